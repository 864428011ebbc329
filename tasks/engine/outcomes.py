"""Run the float and the quantized models in lock-step, for each sample's outcome under each."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import batched, count
from pathlib import Path

import filelock
import numpy as np
import torch
from torch import nn

import quantlib as ql
from quantlib.interception.precision import without_tf32
from quantlib.sequential import at_batch

from .. import digests
from ..metrics.scores import LOWER_IS_BETTER
from ..store import Store
from ..task import Outcome, Task
from .journal import Journal
from .planning import progress, reference_model

FiledPlan = tuple[ql.Plan, dict[str, str]]  # with the digest of each of its files


def outcomes_by_plan(task: Task, plans: Sequence[FiledPlan], store: Store, inputs: object) -> Iterator[list[Outcome]]:
    """Under the float model, then under each plan. Until the next is asked for, a kill loses none of the work."""

    def progress_path(plan_files: dict[str, str]) -> Path:
        return store.progress_path(digests.of_data(inputs, plan_files))

    def forget(path: Path) -> None:
        path.with_suffix(".jsonl").unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)

    model_bytes = sum(parameter.nbytes for parameter in task.model.parameters())
    fitting = 1 if task.stages else int(task.cfg.eval.memory_gb * 2**30 / model_bytes)
    at_once = max(min(fitting, len(plans)), 1)  # `batched` allocates that many places
    with _to_itself(progress_path({})) if task.stages else nullcontext(progress_path({})) as float_path:
        reference = _ready(task, None, float_path)
        for number, group in enumerate([*batched(plans, at_once, strict=False)] or [()]):
            paths = [progress_path(files) for _, files in group]
            models = [_ready(task, plan, path) for (plan, _), path in zip(group, paths, strict=True)]
            journals = [Journal(path.with_suffix(".jsonl")) for path in (float_path, *paths)]
            exact, *outcomes = outcomes_of(task, models, journals, reference)
            del models
            if not number:
                yield exact
            for own, path in zip(outcomes, paths, strict=True):
                yield own
                forget(path)
        forget(float_path)


@contextmanager
def _to_itself(folder: Path) -> Iterator[Path]:
    """Runs of other formats need FP32's activations too, and each removes them as it goes."""
    for number in count():
        (own := folder.with_name(f"{folder.name}-{number}")).parent.mkdir(parents=True, exist_ok=True)
        with suppress(filelock.Timeout), filelock.FileLock(own.with_suffix(".lock"), blocking=False):
            yield own
            return


def _ready(task: Task, plan: ql.Plan | None, folder: Path) -> nn.Module:
    """A model for the evaluation's batches. A large one has taken them through its blocks already."""
    if task.stages is None:
        return reference_model(task) if plan is None else ql.apply(task.model, plan, backend=task.backend)
    samples = task.splits.evaluation
    batches = list(task.batches(samples, task.groups(samples)))
    doing = f"{task.cfg.model.label}: running {plan.recipe['name'] if plan else 'fp32'}"
    return task.stages.run_blocks(plan, batches, task.predict, folder, doing)


def loss_on(task: Task, quantized: nn.Module) -> float:
    """What it loses against the float model, in the score that decides."""
    exact, own = (task.score(found, np.ones((1, len(found)), int)) for found in outcomes_of(task, [quantized]))
    metric = next(iter(exact))
    return float(own[metric][0] - exact[metric][0]) * (1 if metric in LOWER_IS_BETTER else -1)


@torch.no_grad()
@without_tf32()
def outcomes_of(
    task: Task, models: list[nn.Module], journals: list[Journal] | None = None, float_model: nn.Module | None = None
) -> list[list[Outcome]]:
    """Each sample's outcome under the float model, and then under each of `models`. Each of those has a journal."""
    journals = journals or [Journal() for _ in range(1 + len(models))]
    float_model = reference_model(task) if float_model is None else float_model
    samples = task.splits.evaluation
    groups = task.groups(samples)
    pending = [number for number in range(len(groups)) if any(number not in own.batches for own in journals)]
    batches = zip(pending, task.batches(samples, [groups[number] for number in pending]), strict=True)
    for number, batch in progress(batches, task, "evaluating", len(groups), done=len(groups) - len(pending)):
        reference = task.predict(at_batch(float_model, number), batch)
        members = [samples[index] for index in groups[number]]
        for journal, model in zip(journals, [None, *models], strict=True):
            if number not in journal.batches:
                output = reference if model is None else task.predict(at_batch(model, number), batch)
                journal.add(number, task.outcomes(members, batch, output, reference))
    return [journal.outcomes(groups) for journal in journals]
