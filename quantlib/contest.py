"""Decide one site under one recipe."""

from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from . import refinements, search
from .calibration import Observation
from .formats import get_format
from .observers import Distribution
from .plan import Quantization, Site
from .recipes import Recipe
from .rounding import smoothed
from .sampling import Rows
from .scales import Operand, candidates
from .selectors import SELECTORS, tensor_error


class Contest:
    """`pairs` are the candidates that the selector has left, for the layer as it is after any smoothing."""

    def __init__(self, seen: Observation, recipe: Recipe) -> None:
        self.seen, self.recipe = seen, recipe
        self.offset: Tensor | None = None
        self.smoothing: Tensor | None = None
        dynamic = recipe.per_token and seen.place.kind in ("linear", "product", "unseen")
        input, inputs = self._input_side(dynamic)
        if seen.weight is None:
            weight = Operand(seen.other or seen.input)
            weights = candidates(weight, recipe.candidates, recipe.input_scale, recipe, dynamic)
        else:
            weight = Operand(self.matrix(), recipe.per_channel and seen.place.kind != "unseen")
            weights = candidates(weight, recipe.weight_candidates or recipe.candidates, recipe.weight_scale, recipe)
        is_integer = {how: get_format(how.format).is_integer for how in (*inputs, *weights)}
        pairs = [(a, b) for a in inputs for b in weights if not recipe.same_family or is_integer[a] == is_integer[b]]
        if not pairs:
            raise ValueError(f"same_family leaves layer {seen.layer!r} no pair: one side is INT and the other FP.")
        self.pairs = SELECTORS[recipe.selector](pairs, input, weight)
        if seen.weight is None and len(self.pairs) > 1:
            errors = {a: tensor_error(input, a) for a in inputs} | {b: tensor_error(weight, b) for b in weights}
            self.pairs = [min(self.pairs, key=lambda pair: errors[pair[0]] + errors[pair[1]])]

    def _input_side(self, dynamic: bool) -> tuple[Operand, list[Quantization]]:
        seen, recipe, input = self.seen, self.recipe, self.seen.input
        if input is None:
            is_static = not dynamic and any(not get_format(name).block for name in recipe.candidates)
            if (is_static and recipe.input_scale != "one") or recipe.smoothing:
                raise ValueError(f"{recipe.name} needs calibration batches to set the scales of its inputs.")
        elif seen.weight is not None:
            bytes_ = [get_format(name) for name in ("uint8", "int8") if name in recipe.candidates]
            is_image = recipe.exact_pixels and bytes_ and seen.place.kind == "conv"
            steps = refinements.pixel_steps(self.rows(), input) if is_image else None
            if steps is not None and input.bounds is not None:
                self.offset, self.smoothing = input.bounds[0] - bytes_[0].min * steps, steps
                return Operand(input), [Quantization(bytes_[0].name, 1.0)]
            if recipe.smoothing:
                self.smoothing = refinements.smoothing_factors(self.rows(), seen.matrix(), input, recipe)
                input = input if self.smoothing is None else self._smoothed(input, self.smoothing)
        operand = Operand(input)
        return operand, candidates(operand, recipe.candidates, recipe.input_scale, recipe, dynamic)

    def _smoothed(self, input: Distribution, factors: Tensor) -> Distribution:
        """The shape comes from the sampled rows, and the peak from all the data."""
        peak, sampled = float((input.channel_peaks / factors).max()), Distribution.of(self.rows().values)
        return replace(
            sampled,
            values=torch.cat([sampled.values, torch.tensor([-peak if input.is_signed else peak])]),
            counts=torch.cat([sampled.counts, torch.ones(1)]),
            peak=peak,
            batch_peaks=tuple(own * peak / input.peak for own in input.batch_peaks),
        )

    def rows(self, rows: Rows | None = None) -> Rows:
        if (rows := rows or self.seen.rows) is None:
            raise ValueError(f"{self.recipe.name} needs each layer's input rows: calibrate on batches, with rows > 0.")
        x = rows.values if self.offset is None else rows.values - self.offset.to(rows.values.device)
        return rows if self.smoothing is None else replace(rows, values=x / self.smoothing.to(x.device))

    def matrix(self) -> Tensor:
        return smoothed(self.seen.matrix(), self.smoothing)

    def decide(self) -> Site:
        seen, recipe, (input, weight) = self.seen, self.recipe, self.pairs[0]
        if len(self.pairs) > 1:
            input, weight = search.best_pair(seen.layer, self.rows(), self.matrix(), seen.bias, self.pairs, recipe.loss)
        is_random = recipe.rounding == "stochastic"
        seed = xxhash.xxh32_intdigest(f"{recipe.seed} {seen.layer}".encode()) if is_random else None
        site = Site(
            seen.layer, seen.place, seen.callers, seen.owns_weight, seen.macs, seen.reduction, seen.groups,
            input, None if seen.place.kind == "activation" else weight, seed, self.offset, self.smoothing,
        )  # fmt: skip
        if seen.weight is None:
            return site
        # A computed weight may differ at run time, and stored codes would silently replace it.
        if recipe.compensation and seen.place.parameter and not get_format(weight.format).block:
            codes = refinements.compensated_codes(self.rows(), self.matrix(), weight, recipe.bias_correction)
            site = replace(site, codes=codes)
        if recipe.bias_correction:
            site = replace(site, bias_shift=refinements.bias_shift(site, seen.rows or self.rows(), seen.matrix()))
        return site
