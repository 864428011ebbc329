"""Repeat the calibration, and pool each recipe's results."""

import copy
import random
from dataclasses import replace

from quantlib.evaluation.intervals import pooled
from quantlib.recipes import Recipe, get_recipe

from ..metrics.scores import against_float, values_of
from ..store import Result, Store
from .experiment import Experiment
from .results import results_of


def results_over_seeds(
    experiment: Experiment, recipes: list[Recipe], store: Store, compute: bool = True
) -> list[Result | None]:
    """Like `results_of`, with the mean over `seeds` calibrations. The store keeps each seed's own result."""
    if (seeds := experiment.cfg.seeds) == 1:
        return results_of(experiment, recipes, store, compute)
    wanted = [get_recipe("fp32"), *recipes]
    repeats = [results_of(_repeated(experiment, number), wanted, store, compute) for number in range(seeds)]
    reference, *by_recipe = ([own for own in column if own] for column in zip(*repeats, strict=True))
    return [_pooled(own, reference[0]) if reference and len(own) == seeds else None for own in by_recipe]


def _repeated(experiment: Experiment, number: int) -> Experiment:
    if not number:
        return experiment
    cfg = copy.deepcopy(experiment.cfg)
    cfg.seed += number
    repeat = Experiment.of(cfg)
    samples = repeat.splits.calibration
    if sorted(map(repr, samples)) != sorted(map(repr, experiment.splits.calibration)):
        return repeat
    # There are no others to draw, so a resample stands in for them.
    splits = replace(repeat.splits, calibration=random.Random(cfg.seed).choices(samples, k=len(samples)))
    return replace(repeat, splits=splits).with_inputs(data=splits.digest)


def _pooled(results: list[Result], reference: Result) -> Result:
    if (first := results[0])["format"] == "fp32":
        return first
    scores = {metric: pooled([values_of(result, metric) for result in results]) for metric in first["scores"]}
    exact = {metric: values_of(reference, metric) for metric in scores}
    note = (
        f"Scores are means over {len(results)} calibrations, whose spread is in the intervals. Plans are the first's."
    )
    return first | against_float(first, scores, exact) | {"seeds": len(results), "notes": [*first["notes"], note]}
