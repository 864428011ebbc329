"""Compute results: plan each recipe, run the models, and store their scores."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import quantlib as ql
from quantlib.evaluation.intervals import Scores, bootstrap
from quantlib.evaluation.sizes import float_bits, megabytes
from quantlib.files import write_text
from quantlib.recipes import Recipe
from quantlib.selection import check_recipe

from .. import digests
from ..data.images import check_images
from ..store import Store
from ..task import Outcome, Task
from .experiment import Experiment
from .outcomes import loss_on, outcomes_by_plan
from .planning import calibration_needs, plans_for
from .records import plan_details, record_of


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
    found = {
        name: own for name, recipe in zip(names, recipes, strict=True) if (own := _resumed(task, name, recipe, store))
    }
    undecided = [recipe for name, recipe in zip(names, recipes, strict=True) if name not in found]
    judge = partial(loss_on, task.held_out) if task.held_out else None
    folder = store.progress_path(digests.of_data(experiment.inputs, [own.describe() for own in undecided]))
    for recipe, plan, layers, seconds in plans_for(task, undecided, folder, judge):
        name = experiment.name(recipe)
        alike = [own for own in found.values() if calibration_needs(own.recipe) == calibration_needs(recipe)]
        twin = next((own for own in alike if own.plan.gives_same_model(plan)), None)
        details = plan_details(plan) | {
            "select_seconds": seconds,
            "layers": twin.details["layers"] if twin else layers(),
        }
        details["plan_files"] = store.put_plan(name, plan.save)
        write_text(store.progress_path(f"{name}.json"), json.dumps(details))
        found[name] = Planned(name, recipe, load_plan(task, store, name) if task.stages else plan, details)
    shutil.rmtree(folder, ignore_errors=True)
    return [found[name] for name in names]


def load_plan(task: Task, store: Store, name: str) -> ql.Plan:
    return ql.Plan.load(store.plan_path(name), lazily=task.stages is not None)


def _resumed(task: Task, name: str, recipe: Recipe, store: Store) -> Planned | None:
    with suppress(FileNotFoundError, ValueError):
        details = json.loads(store.progress_path(f"{name}.json").read_text(encoding="utf-8"))
        if store.has_plan_files(details["plan_files"]):
            return Planned(name, recipe, load_plan(task, store, name), details)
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
    def scores_of(outcomes: list[Outcome]) -> Scores:
        return bootstrap(partial(task.score, outcomes), len(outcomes), task.cfg.eval.resamples)

    plans = [(sharers[0].plan, sharers[0].details["plan_files"]) for sharers in runs]
    by_plan = outcomes_by_plan(task, plans, store, experiment.inputs)
    reference = scores_of(next(by_plan))
    size = {"bits": float_bits(task.model), "megabytes": megabytes(task.model)}
    for recipe in unquantized:
        store.put(experiment.name(recipe), record_of(experiment, task, recipe, reference, reference, size))
    for sharers, outcomes in zip(runs, by_plan, strict=True):
        scores, size = scores_of(outcomes), {"megabytes": megabytes(task.model, sharers[0].plan)}
        for own in sharers:
            store.put(own.name, record_of(experiment, task, own.recipe, scores, reference, own.details | size))
