"""The runner's own tasks, on the data that QUANTLIB_DATA names."""

import os
from itertools import cycle, islice
from typing import Any

import numpy as np
from torch import nn

from quantlib_tasks.engine.experiment import Experiment
from quantlib_tasks.engine.outcomes import outcomes_of
from quantlib_tasks.engine.planning import CalibrationBatches
from quantlib_tasks.engine.tasks import build_task
from quantlib_tasks.settings import compose
from quantlib_tasks.task import Task


def task_for(model: str, *overrides: str, device: str = "cpu") -> Task:
    if not os.environ.get("QUANTLIB_DATA"):
        raise ValueError("The model benchmarks need real data: set QUANTLIB_DATA (see docs/data.md).")
    return build_task(Experiment.of(compose([f"model={model}", f"device={device}", *overrides])))


def calibration_batches(task: Task) -> list[Any]:
    return list(CalibrationBatches(task))


def full_length_batches(task: Any, samples: int, length: int = 128) -> list[Any]:
    """The task's sentences run together, so that every sample has `length` tokens."""
    texts = cycle(sample.input[0] for sample in task.splits.calibration)
    passages = [" ".join(islice(texts, length // 2)) for _ in range(samples)]
    options = {"truncation": True, "max_length": length, "return_tensors": "pt"}
    return [dict(task.tokenizer(passages[start : start + 8], **options)) for start in range(0, samples, 8)]


def scores_of(task: Task, models: dict[str, nn.Module]) -> dict[str, dict[str, float]]:
    outcomes = outcomes_of(task, list(models.values()))[1:]
    scores = (task.score(own, np.ones((1, len(own)), int)) for own in outcomes)
    return {name: {metric: value[0] for metric, value in own.items()} for name, own in zip(models, scores, strict=True)}
