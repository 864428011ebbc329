"""From a calibration and a recipe to a plan."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import xxhash
from torch import Tensor

from . import refinements, search
from .batches import limited
from .calibration import Calibration, Observation
from .errors import unknown
from .formats import Format, get_format
from .observers import Distribution, Rows
from .operations import WEIGHTLESS_KINDS
from .plan import Place, Plan, Site
from .recipes import Recipe, get_recipe, matches
from .rounding import smoothed
from .scales import Operand, candidates
from .selectors import SELECTORS, tensor_error
from .watching import Sighting, Watcher

_SCOPE_OF = {"product": "attention", "activation": "extra"}
_STREAMED_ELEMENTS = 1 << 23


class _Contest:
    """One site's candidates under one recipe, as seen after any smoothing."""

    def __init__(self, seen: Observation, recipe: Recipe) -> None:
        self.seen, self.recipe, kind = seen, recipe, seen.place.kind
        self.smoothing: Tensor | None = None
        matrix, distribution = None if kind in WEIGHTLESS_KINDS else seen.matrix(), seen.input
        if recipe.smoothing and matrix is not None:
            assert distribution is not None
            self.smoothing = refinements.smoothing_factors(self.rows(), matrix, distribution, recipe)
            if self.smoothing is not None:
                matrix, distribution = smoothed(matrix, self.smoothing), self._smoothed_input(distribution)
        dynamic = recipe.per_token and kind in ("linear", "product", "unseen")
        is_static = not dynamic and any(not get_format(name).block for name in recipe.candidates)
        if distribution is None and is_static and recipe.input_scale != "one":
            raise ValueError(f"{recipe.name} needs calibration batches to set the scales of its inputs.")
        input = Operand(distribution)
        inputs = candidates(input, recipe.candidates, recipe.input_scale, recipe, dynamic)
        if matrix is not None:
            weight = Operand(matrix, recipe.per_channel and kind != "unseen")
            weights = candidates(weight, recipe.weight_candidates or recipe.candidates, recipe.weight_scale, recipe)
        else:
            weight = Operand(seen.other or distribution)
            weights = candidates(weight, recipe.candidates, recipe.input_scale, recipe, dynamic)
        families = {how: get_format(how.format).is_integer for how in (*inputs, *weights)}
        pairs = [(a, b) for a in inputs for b in weights if not recipe.same_family or families[a] == families[b]]
        if not pairs:
            raise ValueError(
                f"same_family leaves layer {seen.layer!r} no pair of formats: one side is INT and the other FP."
            )
        self.pairs = SELECTORS[recipe.selector](pairs, input, weight)
        if matrix is None and len(self.pairs) > 1:
            errors = {a: tensor_error(input, a) for a in inputs} | {b: tensor_error(weight, b) for b in weights}
            self.pairs = [min(self.pairs, key=lambda pair: errors[pair[0]] + errors[pair[1]])]

    def _smoothed_input(self, input: Distribution) -> Distribution:
        """The shape comes from the sampled rows, and the peak from all the data."""
        assert self.smoothing is not None
        peak = float((input.channel_peaks / self.smoothing).max())
        batch_peaks = tuple(own * peak / input.peak for own in input.batch_peaks)
        sampled = Distribution.of(self.rows().values)
        values = torch.cat([sampled.values, torch.tensor([-peak if input.is_signed else peak])])
        return Distribution(
            values, torch.cat([sampled.counts, torch.ones(1)]), peak, input.channel_peaks / self.smoothing, batch_peaks
        )

    def rows(self, rows: Rows | None = None) -> Rows:
        if (rows := rows or self.seen.rows) is None:
            raise ValueError(
                f"{self.recipe.name} needs each layer's input rows: calibrate on batches, with rows above 0."
            )
        return (
            rows
            if self.smoothing is None
            else replace(rows, values=rows.values / self.smoothing.to(rows.values.device))
        )

    def matrix(self) -> Tensor:
        return smoothed(self.seen.matrix(), self.smoothing)

    def decide(self) -> Site:
        seen, recipe, (input, weight) = self.seen, self.recipe, self.pairs[0]
        if len(self.pairs) > 1:
            input, weight = search.best_pair(seen.layer, self.rows(), self.matrix(), seen.bias, self.pairs, recipe.loss)
        seed = (
            xxhash.xxh32_intdigest(f"{recipe.seed} {seen.layer}".encode()) if recipe.rounding == "stochastic" else None
        )
        site = Site(
            seen.layer, seen.place, seen.callers, seen.owns_weight, seen.macs, seen.reduction, seen.groups,
            input, None if seen.place.kind == "activation" else weight, seed, self.smoothing,
        )  # fmt: skip
        if seen.weight is None:
            return site
        if recipe.compensation and not get_format(weight.format).block:
            site = replace(
                site, codes=refinements.compensated_codes(self.rows(), self.matrix(), weight, recipe.bias_correction)
            )
        if recipe.bias_correction:
            site = replace(site, bias_shift=refinements.bias_shift(site, seen.rows or self.rows(), seen.matrix()))
        return site


def _streamed_losses(calibration: Calibration, contests: list[_Contest], batches: Iterable[Any]) -> dict[str, Tensor]:
    """Each pair's loss on every input row of the batches."""
    by_place = {contest.seen.place: contest for contest in contests}
    totals = {contest.seen.layer: torch.zeros(len(contest.pairs), dtype=torch.float64) for contest in contests}
    counts = dict.fromkeys(totals, 0)

    def score(place: Place, layer: str, sighting: Sighting) -> None:
        if (contest := by_place.get(place)) is None or sighting.fetch is None:
            return
        matrix = contest.matrix()
        for chosen in torch.arange(sighting.row_count).split(max(_STREAMED_ELEMENTS // matrix[:, 0].numel(), 256)):
            values = sighting.fetch(chosen)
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
                skipped[layer] = "it multiplies two activations, which takes scope=attention"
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
    contests: Iterable[_Contest] = (_Contest(calibration.sites[layer], own) for layer, own in recipes.items())
    if recipe.search == "exhaustive":
        contests = list(contests)
        if undecided := [contest for contest in contests if len(contest.pairs) > 1]:
            if batches is None:
                raise ValueError("The exhaustive search reads the data again: pass batches= to select.")
            losses = _streamed_losses(calibration, undecided, batches)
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
