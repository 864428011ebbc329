"""Calibrate a task's model, and choose each recipe's plan."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

import quantlib as ql
from quantlib.recipes import Recipe
from quantlib.runtime.floats import sped_up

from ..task import Task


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


def calibrate(task: Task, scope: tuple[str, ...] = (), one_at_a_time: bool = False) -> ql.Calibration:
    batches, cfg = CalibrationBatches(task, one_at_a_time), task.cfg
    return ql.calibrate(
        task.model, batches, forward=task.calibrate_on, rows=cfg.calibration.rows, seed=cfg.seed, scope=scope
    )


def plans_for(task: Task, recipes: list[Recipe]) -> Iterator[tuple[Recipe, ql.Plan, ql.Calibration, float]]:
    """Each recipe's plan, with the calibration behind it and the seconds that choosing took."""
    for needs in dict.fromkeys(map(calibration_needs, recipes)):
        calibration = calibrate(task, *needs)
        sharers = [recipe for recipe in recipes if calibration_needs(recipe) == needs]
        for recipe in progress(sharers, task, "choosing formats"):
            start = time.perf_counter()
            plan = ql.select(calibration, recipe, batches=CalibrationBatches(task))
            yield recipe, plan, calibration, time.perf_counter() - start
