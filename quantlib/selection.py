"""From a calibration and a recipe to a plan."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import search
from .batches import limited
from .calibration import Calibration
from .contest import Contest
from .errors import unknown
from .formats import Format
from .plan import Place, Plan
from .recipes import Recipe, get_recipe, matches
from .sampling import Rows
from .watching import NEEDS_SCOPE, Sighting, Watcher

_SCOPE_OF = {"product": "attention", "activation": "extra"}
_STREAMED_ELEMENTS = 1 << 23


def streamed_losses(calibration: Calibration, contests: list[Contest], batches: Iterable[Any]) -> dict[str, Tensor]:
    """Each pair's loss on every input row of the batches."""
    by_place = {contest.seen.place: contest for contest in contests}
    totals = {contest.seen.layer: torch.zeros(len(contest.pairs), dtype=torch.float64) for contest in contests}
    counts = dict.fromkeys(totals, 0)

    def score(place: Place, layer: str, sighting: Sighting) -> None:
        if (contest := by_place.get(place)) is None or sighting.patches is None:
            return
        matrix = contest.matrix()
        total, height = sighting.patches.total, max(_STREAMED_ELEMENTS // matrix[:, 0].numel(), 256)
        for chosen in np.split(np.arange(total), range(height, total, height)):
            values = sighting.patches.take(chosen)
            everything = torch.ones(len(chosen), device=values.device)
            rows = contest.rows(Rows(values, everything / len(chosen), everything > 0))
            totals[contest.seen.layer] += len(chosen) * search.losses(
                rows, matrix, contest.seen.bias, contest.pairs, contest.recipe.loss
            )
            counts[contest.seen.layer] += len(chosen)

    watcher = Watcher(calibration.model, calibration.folds, calibration.channels_last, (), score)
    for batch in limited(batches, calibration.feed.samples):
        watcher.run(calibration.feed, batch)
    if missed := [layer for layer, count in counts.items() if not count]:
        raise ValueError(
            f"The batches never reached layer {missed[0]!r}. An iterator that calibration used up is empty."
        )
    return {layer: total / counts[layer] for layer, total in totals.items()}


def _assign(calibration: Calibration, recipe: Recipe) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Each quantized layer's recipe, and each other layer's reason."""
    if missing := set(recipe.scope) - set(calibration.scope):
        raise ValueError(f"This recipe needs a calibration on batches, made with scope={missing.pop()!r}.")
    layers = [*calibration.sites, *calibration.skipped]
    for pattern in (*recipe.include, *recipe.exclude, *recipe.overrides):
        if not any(matches(layer, pattern) for layer in layers):
            raise ValueError(f"No layer matches the pattern. {unknown('layer', pattern, layers)}")
    recipes, skipped = {}, dict(calibration.skipped)
    for layer, seen in calibration.sites.items():
        if (scope := _SCOPE_OF.get(seen.place.kind)) and scope not in recipe.scope:
            if scope == "attention":
                skipped[layer] = NEEDS_SCOPE
        elif own := recipe.for_layer(layer):
            recipes[layer] = own
        else:
            skipped[layer] = "the recipe leaves it in float"
    if recipe.candidates and not recipes:
        raise ValueError("No layer is left to quantize after include, exclude and overrides.")
    return recipes, skipped


@torch.inference_mode(False)
@torch.no_grad()
def select(
    calibration: Calibration, recipe: str | Format | Recipe, *, batches: Iterable[Any] | None = None, **options: Any
) -> Plan:
    """Choose each site's formats and scales. `options` change the recipe's; `search="exhaustive"` needs `batches`."""
    recipe = get_recipe(recipe, **options)
    if not isinstance(calibration, Calibration):
        raise ValueError(f"Expected the result of calibrate(), not {type(calibration).__name__}.")
    recipes, skipped = _assign(calibration, recipe)
    contests: Iterable[Contest] = (Contest(calibration.sites[layer], own) for layer, own in recipes.items())
    if recipe.search == "exhaustive":
        contests = list(contests)
        if undecided := [contest for contest in contests if len(contest.pairs) > 1]:
            if batches is None:
                raise ValueError("The exhaustive search reads the data again: pass batches= to select.")
            losses = streamed_losses(calibration, undecided, batches)
            for contest in undecided:
                contest.pairs = [search.least(contest.pairs, losses[contest.seen.layer], contest.seen.layer)]
    sites = tuple(contest.decide() for contest in contests)
    folds, channels_last = (calibration.folds, calibration.channels_last) if sites else ({}, False)
    return Plan(
        recipe.describe(),
        calibration.fingerprint,
        sites,
        skipped,
        folds,
        channels_last,
        calibration.samples,
        calibration.total_macs,
    )
