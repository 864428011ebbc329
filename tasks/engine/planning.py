"""Calibrate a task's model, and choose each recipe's plan."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm import tqdm

import quantlib as ql
from quantlib.budget import Judge
from quantlib.calibration.batches import Feed
from quantlib.calibration.watching import Watching
from quantlib.recipes import Recipe
from quantlib.runtime.floats import sped_up
from quantlib.sequential import Stages, plans_by_block

from .. import digests
from ..task import Task
from .layers import describe_layers


@dataclass
class CalibrationBatches:
    """Can be read more than once, as the exhaustive search does."""

    task: Task
    one_at_a_time: bool = False

    def __iter__(self) -> Iterator[Any]:
        samples = self.task.splits.calibration
        groups = [[index] for index in range(len(samples))] if self.one_at_a_time else self.task.groups(samples)
        return iter(progress(self.task.batches(samples, groups), self.task, "calibrating", len(groups)))


def progress(items: Any, task: Task, doing: str, total: int | None = None, done: int = 0) -> Any:
    return tqdm(items, f"{task.cfg.model.label}: {doing}", total, leave=False, disable=None, initial=done)


def _first_batch(task: Task) -> Any:
    samples = task.splits.calibration
    return next(task.batches(samples, task.groups(samples)[:1]))


@torch.no_grad()
def run_once(task: Task) -> None:
    """Run the float model on one batch."""
    task.calibrate_on(task.model, _first_batch(task))


def reference_model(task: Task) -> nn.Module:
    """The float model, with the speed that owes nothing to quantization. Its BatchNorms stay apart."""
    if task.device.type != "cpu":
        return task.model
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in task.model.modules())
    trial = has_convolutions and ql.calibrate(task.model, [_first_batch(task)], forward=task.calibrate_on, rows=0)
    return sped_up(task.model, bool(trial and trial.channels_last))


def calibration_needs(recipe: Recipe) -> tuple[tuple[str, ...], bool]:
    """Recipes that agree in this share a calibration. A moving average needs many small batches."""
    return recipe.scope, any(variant.input_scale == "moving_average" for variant in recipe.variants())


def calibrate(task: Task, scope: tuple[str, ...] = (), one_at_a_time: bool = False, **options: Any) -> ql.Calibration:
    batches, cfg = CalibrationBatches(task, one_at_a_time), task.cfg
    return ql.calibrate(
        task.model, batches, forward=task.calibrate_on, rows=cfg.calibration.rows, seed=cfg.seed, scope=scope, **options
    )


class Choice(NamedTuple):
    recipe: Recipe
    plan: ql.Plan
    layers: Callable[[], list[dict[str, Any]]]  # describes them
    seconds: float | None  # that choosing took, unless it went block by block


def plans_for(
    task: Task, recipes: list[Recipe], folder: Path | None = None, judge: Judge | None = None
) -> Iterator[Choice]:
    """`folder` keeps the progress of a model that goes block by block. `judge` is for max_drop."""
    for needs in dict.fromkeys(map(calibration_needs, recipes)):
        sharers = [recipe for recipe in recipes if calibration_needs(recipe) == needs]
        hessians = any(recipe.wants_hessians for recipe in sharers)
        if task.stages:
            assert folder is not None
            yield from _by_block(task, task.stages, sharers, hessians, folder)
            continue
        calibration = calibrate(task, *needs, hessians=hessians)
        for recipe in progress(sharers, task, "choosing formats"):
            start = time.perf_counter()
            plan = ql.select(
                calibration, recipe, batches=CalibrationBatches(task), judge=None if recipe.max_drop is None else judge
            )
            yield Choice(recipe, plan, partial(describe_layers, calibration, plan), time.perf_counter() - start)


def _by_block(task: Task, stages: Stages, recipes: list[Recipe], hessians: bool, folder: Path) -> Iterator[Choice]:
    (scope, one_at_a_time), cfg = calibration_needs(recipes[0]), task.cfg
    feed, batches = Feed(task.calibrate_on), list(CalibrationBatches(task, one_at_a_time))
    watching = Watching(feed=feed, scope=scope, rows=cfg.calibration.rows, seed=cfg.seed, hessians=hessians)
    folder /= digests.of_data([recipe.describe() for recipe in recipes])
    found = plans_by_block(stages, batches, recipes, watching, folder, describe_layers)
    for recipe, (plan, layers) in zip(recipes, found, strict=True):
        yield Choice(recipe, plan, partial(list, {layer["layer"]: layer for layer in layers}.values()), None)
