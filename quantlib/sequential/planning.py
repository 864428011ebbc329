"""Calibrate a block, choose for it, and drop it. The plan is the one that the whole model at once would give."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

from torch import nn

from ..calibration import Calibration
from ..calibration.batches import Feed
from ..calibration.calibrating import NEVER_REACHED, observe
from ..calibration.watching import Watching
from ..files import write_text
from ..memory import release_freed
from ..plan import Plan
from ..recipes import Recipe
from ..selection.selecting import check_coverage, check_patterns, select_part
from .stages import Stages, forget_inputs, run_stage

Describe = Callable[[Calibration, Plan], list[Any]]


def plans_by_block(
    stages: Stages,
    batches: Sequence[Any],
    recipes: Sequence[Recipe],
    watching: Watching,
    folder: Path,
    describe: Describe | None = None,
) -> list[tuple[Plan, list[Any]]]:
    """Each recipe's plan, with what `describe` said of each of its parts, which must be JSON data.

    With the same folder, a call that was killed goes on from the block where it stopped. The plans read their codes
    from that folder when they need them.
    """
    for recipe in recipes:
        _check_patterns(stages.model, recipe)
    records: list[dict[str, Any]] = []
    for index in stages.progress("calibrating and choosing"):
        if not (path := folder / f"{index}.json").exists():
            turns = records[-1]["turns"] if records else []
            write_text(
                path, json.dumps(_plan_stage(stages, index, batches, recipes, watching, turns, folder, describe))
            )
        records.append(json.loads(path.read_text(encoding="utf-8")))
        forget_inputs(folder, index)
        release_freed()
    macs = sum({layer: count for record in records for layer, count in record["macs"].items()}.values())
    found = []
    for number, recipe in enumerate(recipes):
        plan = _joined([Plan.load(folder / f"{index}-{number}.json", lazily=True) for index in range(len(stages))])
        check_patterns(recipe.patterns, [*(site.layer for site in plan.sites), *plan.skipped])
        check_coverage(recipe, plan)
        descriptions = [entry for record in records for entry in record["descriptions"][number]]
        found.append((replace(plan, total_macs=macs / plan.samples), descriptions))
    return found


def _check_patterns(model: nn.Module, recipe: Recipe) -> None:
    """Before the long work, as far as the names tell. Some sites get theirs only as the model runs."""
    names = [name.removesuffix("_weight") for name, _ in (*model.named_modules(), *model.named_parameters())]
    check_patterns([own for own in recipe.patterns if not ("product" in own or own.endswith("]"))], names)


def _plan_stage(
    stages: Stages,
    index: int,
    batches: Sequence[Any],
    recipes: Sequence[Recipe],
    watching: Watching,
    turns: list[str],
    folder: Path,
    describe: Describe | None,
) -> dict[str, Any]:
    numbers = cycle(range(len(batches)))  # the exhaustive search goes round again

    def forward(stage: nn.Module, batch: Any) -> None:
        run_stage(stage, watching.feed.run, batch, next(numbers))

    own = replace(watching, feed=Feed(forward, watching.feed.mask), fold=False)
    calibration = observe(stages.float_stage(index, folder), batches, own, stages.fingerprint, turns)
    assert calibration.watcher is not None
    macs, descriptions = {site.layer: site.macs for site in calibration.watcher.sites.values()}, []
    for number, recipe in enumerate(recipes):
        (plan := select_part(calibration, recipe, batches)).save(folder / f"{index}-{number}.json")
        descriptions.append(describe(calibration, plan) if describe else [])
    return {"turns": calibration.watcher.turns, "macs": macs, "descriptions": descriptions}


def _joined(parts: list[Plan]) -> Plan:
    """A layer before the blocks is in every part, and one behind them is unreached in all but the last."""
    sites = {site.layer: site for part in parts for site in part.sites}
    reasons = sorted((entry for part in parts for entry in part.skipped.items()), key=lambda e: e[1] != NEVER_REACHED)
    skipped = {layer: reason for layer, reason in reasons if layer not in sites}
    return replace(parts[0], sites=tuple(sites.values()), skipped=skipped)
