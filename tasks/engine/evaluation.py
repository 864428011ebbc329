"""Compute results: plan each recipe, then run the float and the quantized models in lock-step."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import quantlib as ql
from quantlib.recipes import Recipe

from ..metrics.bootstrap import Scores, bootstrap_counts, difference
from ..settings import is_fp32
from ..store import Store
from ..task import Task
from .experiment import Experiment, source_digest, versions
from .layers import describe_layers
from .tasks import build_task

Details = dict[str, Any]
_PAIRED_METRICS = 3  # whose resampled scores are kept, so that any two results can be compared


@dataclass
class CalibrationBatches:
    """Can be read more than once, as the exhaustive search does."""

    task: Task
    one_at_a_time: bool = False

    def __iter__(self) -> Iterator[Any]:
        samples = self.task.splits.calibration
        groups = [[index] for index in range(len(samples))] if self.one_at_a_time else self.task.groups(samples)
        return iter(_progress(self.task.batches(samples, groups), self.task, "calibrating", len(groups)))


def _progress(items: Any, task: Task, doing: str, total: int | None = None) -> Any:
    return tqdm(items, f"{task.cfg.model.label}: {doing}", total, leave=False, disable=None)


def _needs(recipe: Recipe) -> tuple[tuple[str, ...], bool]:
    """Recipes that agree in this share a calibration. A moving average needs many small batches."""
    return recipe.scope, any(variant.input_scale == "moving_average" for variant in recipe.variants())


def calibrate(task: Task, scope: tuple[str, ...] = (), one_at_a_time: bool = False) -> ql.Calibration:
    batches, cfg = CalibrationBatches(task, one_at_a_time), task.cfg
    return ql.calibrate(
        task.model, batches, forward=task.calibrate_on, rows=cfg.calibration.rows, seed=cfg.seed, scope=scope
    )


def plans_for(task: Task, recipes: list[Recipe]) -> Iterator[tuple[Recipe, ql.Plan, ql.Calibration, float]]:
    """Each recipe's plan, with the calibration behind it and the seconds that choosing took."""
    for needs in dict.fromkeys(map(_needs, recipes)):
        calibration = calibrate(task, *needs)
        for recipe in _progress([recipe for recipe in recipes if _needs(recipe) == needs], task, "choosing formats"):
            start = time.perf_counter()
            plan = ql.select(calibration, recipe, batches=CalibrationBatches(task))
            yield recipe, plan, calibration, time.perf_counter() - start


def _distinct_plans(task: Task, recipes: list[Recipe]) -> list[tuple[ql.Plan, list[tuple[Recipe, Details]]]]:
    """Each plan with the recipes that arrive at it. The mixed recipes often agree, and then one run serves them all."""
    found: list[tuple[ql.Plan, list[tuple[Recipe, Details]]]] = []
    for recipe, plan, calibration, seconds in plans_for(task, recipes):
        sharers = next((own for other, own in found if replace(plan, recipe=other.recipe) == other), [])
        if not sharers:
            found.append((plan, sharers))
        reports = [details["layers"] for other, details in sharers if _needs(other) == _needs(recipe)]
        layers = reports[0] if reports else describe_layers(calibration, plan)
        details = {"select_seconds": seconds, "mac_share": plan.mac_share, "skipped": plan.skipped, "layers": layers}
        sharers.append((recipe, details))
    return found


@torch.no_grad()
def outcomes_of(task: Task, models: list[nn.Module]) -> list[list[Any]]:
    """Each sample's outcome under the float model, and then under each of `models`."""
    samples = task.splits.evaluation
    groups = task.groups(samples)
    outcomes: list[list[Any]] = [[None] * len(samples) for _ in range(1 + len(models))]
    for group, batch in _progress(
        zip(groups, task.batches(samples, groups), strict=True), task, "evaluating", len(groups)
    ):
        reference, members = task.predict(task.model, batch), [samples[index] for index in group]
        for own, model in zip(outcomes, [None, *models], strict=True):
            output = reference if model is None else task.predict(model, batch)
            for index, outcome in zip(group, task.outcomes(members, batch, output, reference), strict=True):
                own[index] = outcome
    return outcomes


def summarise(scores: Scores, reference: Scores) -> dict[str, dict[str, float]]:
    summary = {}
    for metric, values in scores.items():
        if not np.isfinite(values).all():
            raise ValueError(f"The {metric} is not a number: the model's output holds NaN or Inf. Try dtype=float32.")
        summary[metric] = difference(values, reference[metric])
    return summary


def evaluate(experiment: Experiment, recipes: list[Recipe], store: Store) -> None:
    task, cfg = build_task(experiment), experiment.cfg
    splits = task.splits
    counts = bootstrap_counts(len(splits.evaluation), cfg.eval.resamples)

    def put(recipe: Recipe, scores: Scores, reference: Scores, details: dict[str, Any]) -> None:
        record = {
            "experiment": experiment.key(recipe),
            "model": cfg.model.label,
            "task": splits.name if splits.name.startswith("glue/") else experiment.task,
            "format": recipe.name,
            "data": splits.name,
            "is_labelled": splits.is_labelled,
            "n_eval": len(splits.evaluation),
            "n_calibration": len(splits.calibration) if not is_fp32(recipe) else 0,
            "seed": cfg.seed,
            "checkpoint": experiment.checkpoint.name,
            "revision": experiment.checkpoint.revision,
            "device": torch.cuda.get_device_name(task.device) if task.device.type == "cuda" else task.device.type,
            "dtype": cfg.dtype,
            "recipe": recipe.describe(),
            "protocol": task.protocol | {"rows": cfg.calibration.rows, "batch_size": task.batch_size},
            "versions": versions(cfg.model.library) | {"source": source_digest()},
            "scores": summarise(scores, reference),
            "resampled": {metric: scores[metric][1:].round(4).tolist() for metric in list(scores)[:_PAIRED_METRICS]},
        }
        store.put(experiment.name(recipe), record | details)

    planned = _distinct_plans(task, [recipe for recipe in recipes if not is_fp32(recipe)])
    for plan, sharers in planned:
        for recipe, _ in sharers:
            replace(plan, recipe=recipe.describe()).save(store.plan_path(experiment.name(recipe)))
    model_bytes = sum(parameter.nbytes for parameter in task.model.parameters())
    at_once = max(int(cfg.eval.memory_gb * 2**30 / model_bytes), 1)
    for start in range(0, max(len(planned), 1), at_once):
        group = planned[start : start + at_once]
        outcomes = outcomes_of(task, [ql.apply(task.model, plan) for plan, _ in group])
        reference = task.score(outcomes[0], counts)
        for recipe in recipes if start == 0 else []:
            if is_fp32(recipe):
                put(recipe, reference, reference, {})
        for (_, sharers), own in zip(group, outcomes[1:], strict=True):
            scores = task.score(own, counts)
            for recipe, details in sharers:
                put(recipe, scores, reference, details)
