"""The zero-shot scores of results that are stored, found once and kept in the store."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

from quantlib.evaluation.intervals import bootstrap, difference
from quantlib.files import write_text

from .. import digests
from ..store import Result, Store
from .experiment import Experiment


def check_questions(experiment: Experiment) -> None:
    """Before the long work."""
    if not experiment.cfg.lm.tasks:
        return
    if experiment.task != "perplexity":
        raise ValueError(f"lm.tasks needs a causal language model, which {experiment.cfg.model.label} is not.")
    from ..zero_shot import load_questions

    experiment.loaded["questions"] = load_questions(experiment.cfg)


def with_zero_shot(experiment: Experiment, results: dict[str, Result], store: Store) -> dict[str, Result]:
    """With `zero_shot`: for each task, its number of `questions` and each of its `scores`."""
    if not experiment.cfg.lm.tasks:
        return results
    from ..zero_shot import ZeroShot
    from .tasks import build_task

    found: dict[str, dict[str, Any]] = {label: {} for label in results}
    language: Any = build_task(experiment)
    for name, questions in experiment.loaded["questions"].items():
        task = ZeroShot(language, name, questions)
        key = digests.of_data([(sample.input, repr(sample.label)) for sample in task.splits.evaluation])
        paths = {
            label: store.folder / "zero-shot" / f"{own['id']}-{digests.of_data(key, own.get('plan_files'))}.json"
            for label, own in results.items()
        }
        for label, path in paths.items():
            with suppress(OSError, ValueError):
                found[label][name] = json.loads(path.read_text(encoding="utf-8"))
        if missing := {label: own for label, own in results.items() if name not in found[label]}:
            for label, record in _measured(experiment, task, key, missing, store):
                write_text(paths[label], json.dumps(record))
                found[label][name] = record
    return {label: result | {"zero_shot": found[label]} for label, result in results.items()}


def _measured(experiment: Experiment, task: Any, key: str, results: dict[str, Result], store: Store) -> Any:
    from .evaluation import load_plan
    from .outcomes import outcomes_by_plan

    def record_of(outcomes: list[Any], exact: list[Any]) -> dict[str, Any]:
        scores, reference = (bootstrap(partial(task.score, own), len(own), resamples) for own in (outcomes, exact))
        changes = {name: difference(values, reference[name], len(exact), 100) for name, values in scores.items()}
        return {"questions": len(exact), "scores": {name: change._asdict() for name, change in changes.items()}}

    resamples = task.cfg.eval.resamples
    labels = [label for label, result in results.items() if result["format"] != "fp32"]
    plans = [(load_plan(task, store, results[label]["id"]), results[label]["plan_files"]) for label in labels]
    by_plan = outcomes_by_plan(task, plans, store, (experiment.inputs, key))
    exact = next(by_plan)
    yield from ((label, record_of(exact, exact)) for label in results if label not in labels)
    yield from ((label, record_of(own, exact)) for label, own in zip(labels, by_plan, strict=True))
