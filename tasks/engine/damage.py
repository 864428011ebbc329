"""The layers that hurt a result's model most, found once and kept in the store."""

import json
from contextlib import suppress
from typing import Any

from quantlib.files import write_text

from .. import digests
from ..errors import first_line
from ..store import Result, Store
from .experiment import Experiment

_USUAL_SAMPLES = {"text": 32, "detection": 1, "segmentation": 1, "perplexity": 1}
_OTHER_SAMPLES = 16


def with_damage(experiment: Experiment, result: Result, store: Store) -> Result:
    """With `damage`: each layer's, worst first, on a few calibration samples."""
    samples = experiment.cfg.sensitivity.samples
    if samples == 0 or not result.get("layers"):
        return result
    samples = min(samples or _USUAL_SAMPLES.get(experiment.task, _OTHER_SAMPLES), result["n_calibration"])
    path = store.folder / "sensitivity" / f"{result['id']}-{digests.of_data(samples, result['plan_files'])}.json"
    with suppress(OSError, ValueError):
        return result | json.loads(path.read_text(encoding="utf-8"))
    found = _measure(experiment, result, store, samples)
    write_text(path, json.dumps(found))
    return result | found


def _measure(experiment: Experiment, result: Result, store: Store, samples: int) -> dict[str, Any]:
    import quantlib as ql

    from .planning import progress
    from .tasks import build_task

    task = build_task(experiment)
    if task.stages:
        return {"damage_problem": "The layers are ranked only when the whole model is in memory"}
    chosen = task.splits.calibration[:samples]
    batches = [*task.batches(chosen, task.groups(chosen))]
    try:
        with progress(None, task, f"finding the layers that hurt {result['format']}", 1):
            plan = ql.Plan.load(store.plan_path(result["id"]))
            ranking = ql.sensitivity(task.model, plan, batches, forward=task.calibrate_on)
    except ValueError as error:  # a detector's proposals, say, which change with quantization
        return {"damage_problem": first_line(error).partition(". ")[0]}
    return {"damage": dict(zip(ranking.layer, ranking.damage.tolist(), strict=True)), "damage_samples": samples}
