"""Compute results: plan each recipe, then run the float and the quantized models in lock-step."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import quantlib as ql
from quantlib.evaluation.intervals import Scores, bootstrap
from quantlib.evaluation.sizes import float_bits, megabytes
from quantlib.files import write_text
from quantlib.interception.precision import without_tf32
from quantlib.recipes import Recipe
from quantlib.selection import check_recipe

from .. import digests
from ..data.images import check_images
from ..store import Store
from ..task import Outcome, Task
from .experiment import Experiment
from .journal import Journal
from .layers import describe_layers
from .planning import calibration_needs, plans_for, progress, reference_model
from .records import plan_details, record_of

_DRAWS_PER_BATCH = 1009  # more than any site makes


@dataclass(frozen=True)
class Planned:
    name: str  # of its result
    recipe: Recipe
    plan: ql.Plan
    details: dict[str, Any]  # what its result says of the plan


def evaluate(experiment: Experiment, task: Task, recipes: list[Recipe], store: Store) -> None:
    """Store a result for each recipe. Whatever an interrupted call had finished is not done again."""
    for recipe in recipes:
        check_recipe(recipe)
    _check_own_images(task)
    planned = _planned(experiment, task, [recipe for recipe in recipes if not recipe.is_float], store)
    # A plan that was lost, and has come out the same again, keeps its scores.
    runs = _by_model([own for own in planned if not store.is_whole(own.name)])
    unquantized = [recipe for recipe in recipes if recipe.is_float]
    if runs or unquantized:
        _run_and_store(experiment, task, unquantized, runs, store)
    for own in planned:
        store.progress_path(f"{own.name}.json").unlink(missing_ok=True)


def _check_own_images(task: Task) -> None:
    if task.cfg.data.path or task.cfg.data.calibration_path:
        samples = (*task.splits.calibration, *task.splits.evaluation)
        check_images(sample.input for sample in samples if isinstance(sample.input, Path))


def _planned(experiment: Experiment, task: Task, recipes: list[Recipe], store: Store) -> list[Planned]:
    names = [experiment.name(recipe) for recipe in recipes]
    found = {name: own for name, recipe in zip(names, recipes, strict=True) if (own := _resumed(name, recipe, store))}
    undecided = [recipe for name, recipe in zip(names, recipes, strict=True) if name not in found]
    for recipe, plan, calibration, seconds in plans_for(task, undecided):
        name = experiment.name(recipe)
        alike = [own for own in found.values() if calibration_needs(own.recipe) == calibration_needs(recipe)]
        twin = next((own for own in alike if own.plan.gives_same_model(plan)), None)
        layers = twin.details["layers"] if twin else describe_layers(calibration, plan)
        details = plan_details(plan) | {"select_seconds": seconds, "layers": layers}
        details["plan_files"] = store.put_plan(name, plan.save)
        write_text(store.progress_path(f"{name}.json"), json.dumps(details))
        found[name] = Planned(name, recipe, plan, details)
    return [found[name] for name in names]


def _resumed(name: str, recipe: Recipe, store: Store) -> Planned | None:
    with suppress(FileNotFoundError, ValueError):
        details = json.loads(store.progress_path(f"{name}.json").read_text(encoding="utf-8"))
        if store.has_plan_files(details["plan_files"]):
            return Planned(name, recipe, ql.Plan.load(store.plan_path(name)), details)
    return None


def _by_model(planned: list[Planned]) -> list[list[Planned]]:
    """The mixed recipes often agree, and then one run serves them all."""
    runs: list[list[Planned]] = []
    for own in planned:
        if sharers := next((run for run in runs if run[0].plan.gives_same_model(own.plan)), None):
            sharers.append(own)
        else:
            runs.append([own])
    return runs


def _run_and_store(
    experiment: Experiment, task: Task, unquantized: list[Recipe], runs: list[list[Planned]], store: Store
) -> None:
    def journal_of(plan_files: dict[str, str]) -> Journal:
        return Journal(store.progress_path(f"{digests.of_data(experiment.inputs, plan_files)}.jsonl"))

    def scores_of(outcomes: list[Outcome]) -> Scores:
        return bootstrap(partial(task.score, outcomes), len(outcomes), task.cfg.eval.resamples)

    model_bytes = sum(parameter.nbytes for parameter in task.model.parameters())
    at_once = max(int(task.cfg.eval.memory_gb * 2**30 / model_bytes), 1)
    float_journal, reference = journal_of({}), None
    for start in range(0, max(len(runs), 1), at_once):
        group = runs[start : start + at_once]
        journals = [journal_of(sharers[0].details["plan_files"]) for sharers in group]
        models = [ql.apply(task.model, sharers[0].plan) for sharers in group]
        float_outcomes, *outcomes = outcomes_of(task, models, [float_journal, *journals])
        sizes = [{"megabytes": megabytes(models.pop(0))} for _ in group]  # which frees them for the next group
        if reference is None:
            reference = scores_of(float_outcomes)
            size = {"bits": float_bits(task.model), "megabytes": megabytes(task.model)}
            for recipe in unquantized:
                store.put(experiment.name(recipe), record_of(experiment, task, recipe, reference, reference, size))
        for sharers, own_outcomes, journal, size in zip(group, outcomes, journals, sizes, strict=True):
            scores = scores_of(own_outcomes)
            for own in sharers:
                store.put(own.name, record_of(experiment, task, own.recipe, scores, reference, own.details | size))
            journal.delete()
    float_journal.delete()


@torch.no_grad()
@without_tf32()
def outcomes_of(task: Task, models: list[nn.Module], journals: list[Journal] | None = None) -> list[list[Outcome]]:
    """Each sample's outcome under the float model, and then under each of `models`. Each of those has a journal."""
    journals = journals or [Journal() for _ in range(1 + len(models))]
    samples = task.splits.evaluation
    groups, float_model = task.groups(samples), reference_model(task)
    pending = [number for number in range(len(groups)) if any(number not in own.batches for own in journals)]
    batches = zip(pending, task.batches(samples, [groups[number] for number in pending]), strict=True)
    for number, batch in progress(batches, task, "evaluating", len(groups), done=len(groups) - len(pending)):
        reference, members = task.predict(float_model, batch), [samples[index] for index in groups[number]]
        for journal, model in zip(journals, [None, *models], strict=True):
            if number not in journal.batches:
                output = reference if model is None else task.predict(_at_batch(model, number), batch)
                journal.add(number, task.outcomes(members, batch, output, reference))
    return [journal.outcomes(groups) for journal in journals]


def _at_batch(model: nn.Module, number: int) -> nn.Module:
    """Stochastic rounding must draw the same numbers for a batch, whether or not the run was resumed."""
    for site in getattr(model, "quantlib_sites", {}).values():
        site.draws = number * _DRAWS_PER_BATCH
    return model
