"""Each layer's options for its weight, with the bits and the end-to-end damage of each."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from torch import Tensor

from .. import vllm
from ..calibration import Calibration, SiteStatistics
from ..calibration.batches import limited
from ..evaluation.sensitivities import sensitivity
from ..formats import get_format
from ..plan import Plan, Quantization, Site
from ..plan.matrices import smoothed
from ..plan.weights import round_matrix
from ..recipes import RECIPES, Recipe
from ..selection import gptq, refinements, serving
from ..selection.candidates import takes_zero_point, weight_candidates
from ..selection.options import goes_with
from ..selection.selecting import assign, plan_from, units_of
from ..selection.serving import Layers

_WEIGHT_FORMATS = tuple(map(get_format, (*(f"int{bits}" for bits in range(2, 9)), "e4m3fn", "nvfp4")))
_FOUR_BIT_INPUTS = tuple(map(get_format, ("nvfp4", "int4", "uint4")))
_GROUP_SIZES = (0, 128, 64, 32)
_PROBED_OUTPUTS = 48
_PROBED_SAMPLES, _PROBED_TOKENS = 64, 4096
_RUINOUS = 1e6


@dataclass(frozen=True, eq=False)
class Option:
    how: Quantization  # with its scales still to be found
    bits: int
    damage: float = math.nan


@dataclass(frozen=True, eq=False)
class Menu:
    layers: Layers
    recipe: Recipe
    site: Site  # of the layers as one, with its input decided
    options: list[Option]


@dataclass(frozen=True, eq=False)
class Analysis:
    plan: Plan  # whose sites without a menu are final
    menus: list[Menu]

    def totals(self) -> tuple[int, int]:
        """The weights that the plan covers, and the bits of those that have no menu."""
        chosen = {seen.site.layer for menu in self.menus for seen in menu.layers}
        sites = [site for site in self.plan.sites if site.weight]
        return sum(site.weights for site in sites), sum(site.stored_bits for site in sites if site.layer not in chosen)

    def bits(self, pick: Callable[[Iterable[int]], int]) -> float:
        """A weight, with the `min` or the `max` of each menu."""
        weights, fixed = self.totals()
        return (fixed + sum(pick(own.bits for own in menu.options) for menu in self.menus)) / (weights or math.inf)

    def check(self, bits: float | None) -> None:
        if bits is not None and bits < self.bits(min):
            least = math.ceil(self.bits(min) * 100) / 100
            raise ValueError(f"No plan fits bits={bits}: the least that these options allow is {least}.")


def _with_inputs(recipe: Recipe) -> Recipe:
    """With the candidates that `input_bits` leaves."""
    recipe, width = replace(recipe, weight_candidates=recipe.weight_formats), recipe.input_bits or 8
    if width == 16 or not (recipe.candidates or recipe.input_bits):
        return replace(recipe, candidates=(), smoothing=False, exact_pixels=False)
    is_open = recipe.candidates == RECIPES["auto"].candidates
    offered = _FOUR_BIT_INPUTS if is_open and width == 4 else recipe.candidates
    if not (narrow := tuple(format for format in offered if format.bits <= width)):
        raise ValueError(f"No candidate of {recipe.name} fits input_bits={width}.")
    return replace(recipe, candidates=narrow, exact_pixels=recipe.exact_pixels and width == 8)


def _variants(recipe: Recipe) -> Iterator[Recipe]:
    """One for each format, group size and use of zero points that the user has left open."""
    changes = recipe.changes()
    has_one_size = "group_size" in changes or "per_channel" in changes
    sizes = [recipe.group_size] if has_one_size else _GROUP_SIZES
    # In place of auto's own formats come the integers of each width. Those that the user names stay as they are.
    is_open = recipe.weight_formats == RECIPES["auto"].weight_formats
    formats = _WEIGHT_FORMATS if is_open else recipe.weight_formats
    zero_points = [False, True] if is_open and not recipe.weight_zero_point else [recipe.weight_zero_point]
    for format, size, has_zero_point in product(formats, sizes, zero_points):
        if not (format.block and size) and (takes_zero_point(format) or not has_zero_point):
            weights = {"weight_candidates": (format,), "group_size": size, "weight_zero_point": has_zero_point}
            yield replace(_with_inputs(recipe), **weights)  # type: ignore[arg-type]


def _runnable(
    calibration: Calibration, layers: Layers, recipe: Recipe, target: str | None
) -> list[tuple[Recipe, Recipe]]:
    """Each variant that the target runs, with what is left of it there."""
    found, refusal = [], ValueError(f"No format is left for layer {layers[0].site.layer!r}.")
    for variant in _variants(recipe):
        try:
            [(_, own)] = units_of(calibration, {seen.site.layer: variant for seen in layers}, target)
            found.append((variant, own))
        except ValueError as error:
            refusal = error
    if not found:
        raise refusal
    return found


def _quantization(matrix: Tensor, recipe: Recipe) -> Quantization:
    """A channel is one group, with a group's 16-bit scale and its use of every code."""
    is_one_group = recipe.group_size >= matrix.shape[2] or (recipe.per_channel and not recipe.group_size)
    if recipe.weight_formats[0].block or not is_one_group:
        return weight_candidates(matrix, replace(recipe, per_channel=False, weight_scale="minmax"))[0]
    [how] = weight_candidates(matrix, replace(recipe, group_size=matrix.shape[2]))
    return replace(how, granularity="channel", group_size=0)


class _Probe:
    """One layer, with the statistics of its float inputs."""

    def __init__(self, seen: SiteStatistics, site: Site, recipe: Recipe, all_rows: float) -> None:
        self._seen, self._site, self._recipe = seen, site, recipe
        self.matrix, rows = smoothed(seen.matrix(), site.smoothing), refinements.as_met(site, seen.rows)
        self._energy = refinements.input_energy(site, rows, seen.moments)
        self._feedback = gptq.feedback_for(site, rows, seen.moments, recipe.bias_correction)
        # GPTQ would learn a classifier's few rows by heart, and its trial on them would show no damage.
        self._is_memorised = all_rows < 8 * site.reduction and (
            seen.moments is not None or all_rows < 2 * len(rows.values)
        )

    def trial(self, how: Quantization) -> tuple[Site, float]:
        """The site with its weight alone rounded, and its `error`."""
        compensates = self._recipe.compensation and not self._is_memorised
        site = replace(self._site, input=None, weight=refinements.searched_scales(self.matrix, how, self._energy))
        assert site.weight is not None and self._seen.rows is not None
        if compensates:
            site = replace(site, codes=gptq.compensated(self._feedback, self.matrix, site.weight).codes.cpu())
        if self._recipe.bias_correction:
            site = replace(site, bias_shift=refinements.bias_shift(site, self._seen.rows, self._seen.matrix()))
        return site, self.error(how, compensates)

    def error(self, how: Quantization, compensates: bool) -> float:
        """In the layer's output, on some of its channels. GPTQ leaves of each column's error what no other predicts."""
        groups, outputs = (slice(None, None, max(size // _PROBED_OUTPUTS, 1)) for size in self.matrix.shape[:2])
        part = self.matrix[groups, outputs].contiguous()
        errors = round_matrix(part, refinements.searched_scales(part, how, self._energy[groups])).sub_(part).square_()
        weights = self._feedback.unpredicted if compensates else self._energy
        return float((errors.mean(1) * weights[groups]).mean())


def _is_open(seen: SiteStatistics, recipe: Recipe) -> bool:
    """ONNX's targets have 8 bits and nothing else."""
    return recipe.has_budget and seen.weight is not None and seen.is_constant and recipe.target in (None, "vllm")


def _offers(
    calibration: Calibration, recipes: dict[str, Recipe], target: str | None
) -> dict[Layers, list[tuple[Recipe, Recipe]]]:
    """The variants for each set of layers whose weight the budget decides. The one nearest to 4 bits is first."""
    names = [layer for layer, own in recipes.items() if _is_open(calibration.sites[layer], own)]
    offers = {}
    for together in vllm.fused_sets(names) if target == "vllm" else [[name] for name in names]:
        layers = tuple(calibration.sites[name] for name in together)
        variants = _runnable(calibration, layers, recipes[together[0]], target)
        offers[layers] = sorted(variants, key=lambda pair: abs(pair[0].weight_formats[0].bits - 4))
    return offers


def analyse(calibration: Calibration, recipe: Recipe, batches: Sequence[Any]) -> Analysis:
    """It serves every budget. One option of each layer is tried end to end, and the others are scaled from that."""
    recipes, skipped = assign(calibration, recipe)
    offers = _offers(calibration, recipes, recipe.target)
    recipes |= {layer: _with_inputs(own) for layer, own in recipes.items() if own.has_budget}
    for layers, variants in offers.items():
        for_inputs = replace(variants[0][0], compensation=False, bias_correction=False)
        recipes |= {seen.site.layer: for_inputs for seen in layers}
    plan = plan_from(calibration, recipe, recipes, skipped, batches)
    sites, menus, trials = {site.layer: site for site in plan.sites}, list[Menu](), list[Site]()
    for layers, variants in offers.items():
        seen, own = serving.joined(layers), variants[0][1]
        site = replace(sites[seen.site.layer], outputs=seen.site.outputs, options=())
        matrix = seen.matrix()
        hows = [_quantization(matrix, variant) for _, variant in variants]
        hows = [how for how in hows if goes_with(site.input, how, own)]
        bits = (sum(how.stored_bits(one.site.outputs, site.reduction) for one in layers) for how in hows)
        menus.append(Menu(layers, own, site, [*map(Option, hows, bits)]))
    Analysis(plan, menus).check(recipe.bits)
    for menu in menus:
        rows = calibration.samples * menu.site.macs / menu.layers[0].site.weights
        probe = _Probe(serving.joined(menu.layers), menu.site, menu.recipe, rows)
        trial, error = probe.trial(menu.options[0].how)
        trials += serving.parted(trial, menu.layers)
        shares = (probe.error(option.how, menu.recipe.compensation) / (error or 1) for option in menu.options)
        menu.options[:] = [replace(option, damage=share) for option, share in zip(menu.options, shares, strict=True)]
    damages = _damages(calibration, replace(plan, sites=tuple(trials)), batches) if trials else {}
    for menu in menus:
        worth = sum(damages[seen.site.layer] for seen in menu.layers)
        menu.options[:] = [replace(option, damage=worth * option.damage) for option in menu.options]
    return Analysis(plan, menus)


def _damages(calibration: Calibration, plan: Plan, batches: Sequence[Any]) -> dict[str, float]:
    assert calibration.model is not None and calibration.watcher is not None
    feed, rows = calibration.watcher.feed, max(site.macs / site.weights for site in plan.sites)
    # A language model's window holds hundreds of predictions.
    samples = max(int(_PROBED_TOKENS / rows), 1) if calibration.heads else _PROBED_SAMPLES
    found = sensitivity(
        calibration.model, plan, limited(batches, samples), forward=feed.forward, mask=feed.mask, measured=0
    )
    return dict(zip(found.layer, found.damage.clip(upper=_RUINOUS), strict=True))
