"""The steps put together: quantize a model, or compare several ways to."""

import random
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from .budget import Judge, plan_within
from .calibration import Calibration, calibrate
from .calibration.batches import Feed, ForwardFunction, call_model, call_without_labels, check_count, limited
from .calibration.sites import declared_head
from .calibration.watching import Watching
from .evaluation.answer import check_tolerance, labelled
from .export.compressed_tensors import check_model
from .formats import Format
from .interception.copying import independent_copy
from .interception.modules import eager
from .plan import Plan
from .recipes import Recipe, get_recipe, several
from .runtime.applying import Backend, apply, check_backend
from .selection import check_recipe
from .selection.selecting import check_coverage, check_patterns, select_part
from .sequential import Stages, blocks_of, plans_by_block

if TYPE_CHECKING:
    from .evaluation.comparison import Comparison

_CALIBRATION_OPTIONS = ("forward", "mask", "samples", "rows", "fold", "hessians")
_LARGE = 10**8  # parameters


def select(
    calibration: Calibration,
    recipe: str | Format | Recipe,
    *,
    batches: Iterable[Any] | None = None,
    judge: Judge | None = None,
    **options: Any,
) -> Plan:
    """Choose each site's formats and scales. `options` change the recipe's.

    `search="exhaustive"`, `bits` and `max_drop` need the `batches` again, and so does `target="onnx"` for a model
    with convolutions. `max_drop` also needs `judge(quantized)`, which says how much that model loses.
    """
    check_recipe(recipe := get_recipe(recipe, **options))
    if not isinstance(calibration, Calibration):
        raise ValueError(f"Expected the result of calibrate(), not {type(calibration).__name__}.")
    _check_judge(recipe, judge)
    check_patterns(recipe.patterns, [*calibration.sites, *calibration.skipped])
    if recipe.has_budget:
        plan = plan_within(calibration, recipe, batches, judge)
    else:
        plan = select_part(calibration, recipe, batches)
    check_coverage(recipe, plan)
    return plan


def _check_judge(recipe: Recipe, judge: Judge | None) -> None:
    if (recipe.max_drop is None) != (judge is None):
        raise ValueError("max_drop and judge go together: judge(quantized) gives that model's loss on held-out data.")


def quantize(
    model: nn.Module,
    batches: Iterable[Any] | None,
    recipe: str | Format | Recipe = "all_mixed",
    *,
    inplace: bool = False,
    backend: Backend = None,
    by_block: bool | None = None,
    judge: Judge | None = None,
    **options: Any,
) -> nn.Module:
    """`calibrate`, `select` and `apply` in one, with the options of all three.

    `by_block` calibrates and chooses a transformer block at a time, which gives the same plan in less memory. That is
    the default for a large language model.
    """
    feeding = {name: options.pop(name) for name in _CALIBRATION_OPTIONS if name in options}
    check_recipe(recipe := get_recipe(recipe, **options))
    check_backend(backend)
    _check_judge(recipe, judge)
    if recipe.search == "exhaustive" and isinstance(batches, Iterator):
        raise ValueError("The exhaustive search reads the data twice: pass a list or a DataLoader, not an iterator.")
    if recipe.target == "vllm":
        check_model(model)
    model, feeding = eager(model), {"hessians": recipe.wants_hessians, **feeding}
    can_go_by_block = batches is not None and not recipe.has_budget
    if by_block and not can_go_by_block:
        raise ValueError("by_block needs calibration batches, and a recipe without bits or max_drop.")
    tries_blocks = by_block or (by_block is None and can_go_by_block and _is_large_language_model(model))
    if batches is not None and (tries_blocks or (recipe.reads_data_twice and isinstance(batches, Iterator))):
        batches = list(limited(batches, feeding.get("samples")))
    plan = None
    if tries_blocks:
        # Some models pass more between their blocks than it can replay. They take the usual way, as do mistakes.
        with suppress(*() if by_block else (Exception,)):
            plan = _plan_by_block(model, batches, recipe, **feeding)
    if plan is None:
        # The calibration has a copy of the model, which goes before `apply` makes another.
        calibration = calibrate(model, batches, seed=recipe.seed, scope=recipe.scope, **feeding)
        plan = select(calibration, recipe, batches=batches, judge=judge)
        del calibration
    return apply(model, plan, inplace=inplace, backend=backend)


def _is_large_language_model(model: nn.Module) -> bool:
    is_large = sum(parameter.numel() for parameter in model.parameters()) >= _LARGE
    return is_large and declared_head(model) is not None and bool(blocks_of(model))


def _plan_by_block(
    model: nn.Module,
    batches: Any,
    recipe: Recipe,
    forward: ForwardFunction | None = None,
    mask: Any = Feed.mask,
    samples: int | None = None,
    **options: Any,
) -> Plan:
    watching = Watching(
        feed=Feed(forward or call_model, mask, samples), scope=recipe.scope, seed=recipe.seed, **options
    )
    with tempfile.TemporaryDirectory() as folder:
        [(plan, _)] = plans_by_block(Stages(model), batches, [recipe], watching, Path(folder))
        sites = (site if site.codes is None else replace(site, codes=site.codes.to("cpu")) for site in plan.sites)
        return replace(plan, sites=tuple(sites))


def compare(
    model: nn.Module,
    recipes: Iterable[str | Format | Recipe],
    calibration_batches: Iterable[Any] | None,
    evaluation_batches: Iterable[Any],
    metric: Callable[[Any, Any], Any] | None = None,
    *,
    tolerance: float | None = None,
    greater_is_better: bool = True,
    seeds: int = 1,
    **options: Any,
) -> "Comparison":
    """A DataFrame with a row per recipe and one for FP32, which prints with the answer: which recipe to use.

    `metric(output, batch)` gives one value per sample. The answer is the smallest recipe that loses no more than
    `tolerance` of it, by default 1% of FP32's score. `seeds` repeats the calibration on resamples of its batches.
    `options` are those of `calibrate` and of every recipe.
    """
    from .evaluation import comparison  # it imports pandas

    feeding = {name: options.pop(name) for name in _CALIBRATION_OPTIONS if name in options}
    feeding["forward"] = feeding.get("forward") or call_without_labels
    named = labelled([get_recipe(own, **options) for own in map(get_recipe, several(recipes)) if not own.is_float])
    if not named:
        raise ValueError("Give at least one recipe to compare with fp32, such as ['int8', 'auto'].")
    for recipe in named.values():
        check_recipe(recipe)
        _check_judge(recipe, None)
    check_tolerance("tolerance", tolerance)
    check_count("seeds", seeds, least=1)
    model, feed = eager(model), Feed(feeding["forward"], feeding.get("mask", Feed.mask))
    if seeds > 1 or any(recipe.reads_data_twice for recipe in named.values()):
        calibration_batches = list(
            limited(() if calibration_batches is None else calibration_batches, feeding.get("samples"))
        )
    if seeds > 1 and len(calibration_batches) < 2:  # type: ignore[arg-type]
        raise ValueError("seeds resamples the calibration batches, so it needs two or more.")
    # A metric or a batch that does not fit shows before the long work.
    evaluation_batches = limited(evaluation_batches, None)
    first = [batch for batch in [next(evaluation_batches, None)] if batch is not None]
    comparison.outcomes_of([independent_copy(model).eval()], first, feed, metric)
    repeats = [_plans(model, list(named.values()), calibration_batches, repeat, feeding) for repeat in range(seeds)]
    plans = {label: [own[number] for own in repeats] for number, label in enumerate(named)}
    evaluate = partial(comparison.outcomes_of, batches=chain(first, evaluation_batches), feed=feed, metric=metric)
    return comparison.tabulate(model, named, plans, evaluate, tolerance, greater_is_better)


def _plans(model: nn.Module, recipes: list[Recipe], batches: Any, repeat: int, feeding: dict[str, Any]) -> list[Plan]:
    """From one calibration."""
    if repeat:
        batches = random.Random(repeat).choices(batches, k=len(batches))
    scope = {name for recipe in recipes for name in recipe.scope}
    feeding = {"hessians": any(recipe.wants_hessians for recipe in recipes), **feeding}
    calibration = calibrate(model, batches, seed=recipes[0].seed + repeat, scope=scope, **feeding)
    return [select(calibration, recipe, batches=batches) for recipe in recipes]
