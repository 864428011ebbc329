"""Repeat the calibration, and pool each recipe's results."""

import copy
import random
from dataclasses import replace

from quantlib.recipes import Recipe, get_recipe

from ..metrics.scores import over_seeds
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
    return [over_seeds(own, reference[0]) if reference and len(own) == seeds else None for own in by_recipe]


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
