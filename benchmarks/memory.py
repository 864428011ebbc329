"""Peak memory against the number of calibration samples, each in a fresh process."""

import multiprocessing
import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from typing import Any

import quantlib as ql

from .workloads import calibration_batches, task_for


def _peak_megabytes(model: str, samples: int, size: str) -> float:
    task = task_for(model, "calibration.samples=32", "eval.limit=1", f"model.image.size={size}")
    batches = cycle(calibration_batches(task))
    ql.select(ql.calibrate(task.model, batches, forward=task.calibrate_on, samples=samples), "all_mixed")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run() -> Iterator[dict[str, Any]]:
    for model, size, counts in (("mobilenetv2", "224", (256, 2560)), ("espnet", "[1024,2048]", (8, 256))):
        # A spawned process would inherit this one's peak; one from a fork server starts small.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
            few, many = (pool.submit(_peak_megabytes, model, count, size).result() for count in counts)
        sizes = {"model": model, "input": size, "samples": f"{counts[0]} and {counts[1]}"}
        yield sizes | {
            "fewer, MB": round(few),
            "more, MB": round(many),
            "ratio (at most 1.1)": many / few,
            "met": many <= 1.1 * few,
        }
