"""Whole models: the quantized forward pass, the search, and a table row from the command line."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

import quantlib as ql
from quantlib.interception.copying import independent_copy
from quantlib.interception.folding import fold
from quantlib_tasks.engine.planning import CalibrationBatches
from quantlib_tasks.task import Task

from . import hooks, peers
from .timing import interleaved
from .workloads import calibration_batches, full_length_batches, task_for

Row = dict[str, Any]
_FORWARD_ROUNDS = {"resnet18_a1": 8, "mobilenetv2": 8, "distilbert": 24}


def runner(task: Task, batches: list[Any]) -> Callable[[nn.Module], None]:
    def run(model: nn.Module) -> None:
        for batch in batches:
            task.calibrate_on(model, batch)

    return run


def _seconds(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def forward(device: str) -> Iterator[Row]:
    for model, rounds in _FORWARD_ROUNDS.items():
        on_gpu = device == "cuda"
        task = task_for(model, "eval.limit=1", device=device)
        batches = [next(iter(CalibrationBatches(task)))]
        run = runner(task, batches)
        calibration = ql.calibrate(task.model, batches, forward=task.calibrate_on)
        peaks, models = hooks.input_peaks(task.model, run), {("", "fp32"): task.model}
        names = ("int8", "e4m3fn", "hif8")
        for name in names:
            models[name, "ours"] = ql.apply(task.model, ql.select(calibration, name))
            if peers.casts(name, device):
                models[name, "hooks"] = hooks.quantized(task.model, peaks, dict.fromkeys(peaks, (name, name)))
            if name in ("int8", "e4m3fn"):
                models[name, "ModelOpt"] = hooks.with_modelopt(task.model, run, name)
        calls = {" ".join(key): partial(run, own) for key, own in models.items()}
        seconds = interleaved(calls, 10 if on_gpu else rounds, on_gpu)
        for name in names:
            ratios = {tool: seconds[f"{name} {tool}"] / seconds[" fp32"] for format, tool in models if format == name}
            yield {"model": model, "format": name, **ratios}


def search() -> Iterator[Row]:
    for model, limit, rounds in (("resnet18_a1", 2, 1), ("mobilenetv2", 2, 3), ("distilbert", 3, 1)):
        task = task_for(model, "eval.limit=1")
        batches = full_length_batches(task, 256) if model == "distilbert" else calibration_batches(task)
        calibration = ql.calibrate(task.model, batches)
        calls = {
            "pass": partial(runner(task, batches), task.model),
            "calibrate": partial(ql.calibrate, task.model, batches),
        }
        recipes = ("all_mixed", "mixed_fp8", "mixed_fp8_r", "auto")
        seconds = interleaved(calls | {recipe: partial(ql.select, calibration, recipe) for recipe in recipes}, rounds)
        passes, auto = ((seconds["calibrate"] + seconds[recipe]) / seconds["pass"] for recipe in ("all_mixed", "auto"))
        speedup = seconds["mixed_fp8"] / seconds["mixed_fp8_r"]
        yield {
            "model": model,
            "all_mixed, passes": passes,
            "target": limit,
            "auto, passes (at most 10)": auto,
            "MSE over resolution (at least 3)": speedup,
            "met": passes <= limit and speedup >= 3 and auto <= 10,
        }


def _row_by_hooks(model: str) -> dict[str, float]:
    """Each image is decoded once and kept, BatchNorm is folded, and the three searches share one pass."""
    task = task_for(model)
    batches, folded = calibration_batches(task), independent_copy(task.model)
    fold(folded, ql.calibrate(task.model, batches[:1], rows=0).folds)
    peaks = hooks.input_peaks(folded, run := runner(task, batches))
    models = {name: hooks.quantized(folded, peaks, choice) for name, choice in hooks.choose(folded, run, peaks).items()}
    samples = task.splits.evaluation
    images = list(task.batches(samples, task.groups(samples)))
    guesses = {
        name: torch.cat([own(x).argmax(1) for x in images]) for name, own in {"fp32": task.model, **models}.items()
    }
    return {name: 100 * float((own.numpy() == task.labels).mean()) for name, own in guesses.items()}  # type: ignore[attr-defined]


def row() -> Iterator[Row]:
    """Our time includes starting Python; the peer's leaves out its imports and its compiling."""
    for name in (*hooks.FORMATS, "e4m3fn"):
        hooks.fastest_cast(name, "cpu")
    for model in ("mobilenetv2", "resnet18_a1"):
        with tempfile.TemporaryDirectory() as output:
            command = [sys.executable, "tasks/run.py", "table=table2", f"table.models=[{model}]", f"output={output}"]
            command.append("device=cpu")
            ours, again = (_seconds(partial(subprocess.run, command, check=True, capture_output=True))[0] for _ in "12")
            found = pd.read_csv(Path(output, "results.csv")).query("metric == 'top1'").set_index("format")
        theirs, scores = _seconds(partial(_row_by_hooks, model))
        yield {
            "model": model,
            "images": int(found.n_eval.iloc[0]),
            "ours, s": ours,
            "hooks, s": theirs,
            "speed-up (at least 3)": theirs / ours,
            "largest top-1 gap": max(abs(found.value[name] - score) for name, score in scores.items()),
            "finished table, s (at most 2)": again,
            "met": theirs >= 3 * ours and again <= 2,
        }
