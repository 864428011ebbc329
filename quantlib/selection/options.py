"""One site under one recipe: its options, the error of each, and the site that the chosen one gives."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import torch
import xxhash
from torch import Tensor

from ..calibration import SiteStatistics
from ..calibration.observers import Distribution
from ..calibration.sampling import Rows
from ..plan import Option, Quantization, Site
from ..plan.matrices import smoothed
from ..plan.quantization import name_of
from ..recipes import Recipe
from ..targets import has_integer_kernels
from . import gptq, refinements
from .candidates import cache_candidates, input_candidates, weight_candidates
from .checks import PIXEL_FORMATS
from .fusing import Ties, with_room_for_bias, with_whole_bias
from .output_errors import Pair, screened_losses
from .scale_rules import Operand
from .selectors import SELECTORS, Selector, tensor_error


def goes_with(input: Quantization | None, weight: Quantization, recipe: Recipe) -> bool:
    if input and recipe.target == "vllm":
        return input.name == weight.name
    return not (recipe.same_family and input and input.format.is_integer != weight.format.is_integer)


class SiteOptions:
    """`pairs` are the options still in the running, for the layer as it is after any smoothing."""

    def __init__(self, seen: SiteStatistics, recipe: Recipe, ties: Ties | None = None) -> None:
        """`ties` are given for a runtime that fuses layers."""
        self.seen, self.site, self.recipe, self._ties = seen, seen.site, recipe, ties
        # Only if it wants them, so that a recipe's plan does not depend on what else the calibration serves.
        self._moments = seen.moments if recipe.wants_hessians else None
        self._check()
        per_token = recipe.per_token and self.site.address.kind in ("linear", "product", "unseen")
        is_cached = self.site.address.kind == "product" and "kv_cache" in recipe.scope
        is_cache_alone = is_cached and "attention" not in recipe.scope
        input, inputs = (Operand(seen.input), []) if is_cache_alone else self._input_side(per_token)
        if seen.weight is None:
            weight = Operand(seen.other or seen.input)
            weights = cache_candidates(weight, recipe) if is_cached else input_candidates(weight, recipe, per_token)
        else:
            weight = Operand(self.matrix(), recipe.per_channel and self.site.address.kind != "unseen")
            weights = [*map(self._searched, weight_candidates(weight, recipe))]
        lefts: list[Quantization | None] = [*inputs] or [None]
        self.pairs: list[Pair] = [(a, b) for a in lefts for b in weights if goes_with(a, b, recipe)]
        if not self.pairs:
            raise ValueError(f"same_family leaves layer {self.site.layer!r} no pair: one side is INT and the other FP.")
        self._errors: dict[Pair, float] = {}
        self._estimated: set[Pair] = set()
        if recipe.selector in SELECTORS:
            self._narrow_to_formats(SELECTORS[recipe.selector], input, weight)
        if seen.weight is None and len(self.pairs) > 1:
            self.settle(_each_alone(tensor_error, self.pairs, input, weight))

    def _check(self) -> None:
        """Refuse an option that the user has set, and that this layer cannot have."""
        asked, layer = self.recipe.changes(), self.site.layer
        if asked.get("compensation") and self.seen.weight is not None and not self.seen.is_constant:
            raise ValueError(
                f"compensation needs a stored weight, and the model computes that of layer {layer!r}. "
                f"Turn it off there with overrides={{{layer!r}: {{'compensation': False}}}}."
            )
        if self.site.address.kind == "unseen" and (asked.get("per_channel") or asked.get("weight_zero_point")):
            raise ValueError(f"Without calibration batches, the output channels of layer {layer!r} are unknown.")

    def _searched(self, weight: Quantization) -> Quantization:
        # A computed weight may differ at run time, and a site that no batch has shown has no known shape.
        has_fixed_weight = self.seen.is_constant and self.site.address.kind != "unseen"
        if not (weight.group_size and self.recipe.weight_scale == "clip" and has_fixed_weight):
            return weight
        if self.seen.rows is None and self._moments is None:
            energy = torch.ones_like(self.matrix()[:, 0])
        else:
            energy = refinements.input_energy(self.site, self.seen.rows and self.rows(), self._moments)
        return refinements.searched_scales(self.matrix(), weight, energy)

    def _input_side(self, per_token: bool) -> tuple[Operand, list[Quantization]]:
        seen, recipe, input = self.seen, self.recipe, self.seen.input
        if self._ties and (tied := self._ties.inputs.get(self.site.address)):
            return Operand(input), [tied]
        if input is None:
            is_static = not per_token and any(not format.block for format in recipe.candidates)
            if (is_static and (recipe.input_scale != "one" or recipe.input_zero_point)) or recipe.smoothing:
                raise ValueError(f"{recipe.name} needs calibration batches to set the scales of its inputs.")
        elif seen.weight is not None:
            if pixels := self._exact_pixels(input):
                return Operand(input), [pixels]
            if recipe.smoothing:
                factors = refinements.smoothing_factors(self.rows(), seen.matrix(), input, recipe)
                self.site = replace(self.site, smoothing=factors)
                input = input if factors is None else self._smoothed(input, factors)
        operand = Operand(input)
        return operand, input_candidates(operand, recipe, per_token)

    def _exact_pixels(self, input: Distribution) -> Quantization | None:
        format = next((format for format in PIXEL_FORMATS if format in self.recipe.candidates), None)
        if not (self.recipe.exact_pixels and format and self.site.address.kind == "conv") or input.bounds is None:
            return None
        if (steps := refinements.pixel_steps(self.rows(), input)) is None:
            return None
        self.site = replace(self.site, offset=input.bounds[0] - format.min * steps, smoothing=steps)
        return Quantization(format=format, scale=1.0)

    def _smoothed(self, input: Distribution, factors: Tensor) -> Distribution:
        """The shape comes from the sampled rows, and the peak from all the data."""
        peak, sampled = float((input.channel_peaks / factors).max()), Distribution.of(self.rows().values)
        is_negative = -sampled.extremes[0] > sampled.extremes[1]
        # The sample may have missed every negative value, and an unsigned format must not be tempted.
        extremes = torch.tensor([-peak if is_negative else peak, -1e-6 * peak * input.is_signed])
        return replace(
            sampled,
            values=torch.cat([sampled.values, extremes]),
            counts=torch.cat([sampled.counts, torch.tensor([1, 0])]),
            peak=peak,
            batch_peaks=tuple(own * peak / input.peak for own in input.batch_peaks),
        )

    def rows(self, rows: Rows | None = None) -> Rows:
        """The sampled rows, or those given, as the quantizer meets them."""
        return refinements.as_met(self.site, rows or self.seen.rows)

    def matrix(self) -> Tensor:
        return smoothed(self.seen.matrix(), self.site.smoothing)

    def _narrow_to_formats(self, cost: Selector, input: Operand, weight: Operand) -> None:
        """Keep the two formats of least cost. One that comes with several scales is judged at its first."""
        firsts = {_formats_of(pair): pair for pair in reversed(self.pairs)}
        if len(firsts) > 1:
            self._errors = _each_alone(cost, [pair for pair in self.pairs if pair in firsts.values()], input, weight)
            best = _formats_of(self._least(self._errors))
            self.pairs = [pair for pair in self.pairs if _formats_of(pair) == best]

    def _least(self, errors: Mapping[Pair, float]) -> Pair:
        """The default allocator: each site takes its own best option."""
        if not (finite := [pair for pair, error in errors.items() if math.isfinite(error)]):
            raise ValueError(f"The loss of layer {self.site.layer!r} is not finite for any candidate.")
        return min(finite, key=errors.__getitem__)

    def settle(self, errors: Mapping[Pair, float]) -> None:
        self.pairs, self._errors = [self._least(errors)], self._errors or dict(errors)

    def _options(self) -> tuple[Option, ...]:
        """Each pair of formats at its best scales."""
        best: dict[object, Option] = {}
        finite = (pair for pair, error in self._errors.items() if math.isfinite(error))
        for pair in sorted(finite, key=self._errors.__getitem__):
            site = replace(self.site, weight=pair[1])
            option = Option(
                input=name_of(pair[0]),
                weight=pair[1].name,
                error=self._errors[pair],
                bits=site.stored_bits / site.weights if site.weights else None,
                is_estimate=pair in self._estimated,
            )
            best.setdefault(_formats_of(pair), option)
        return tuple(best.values())

    def decide(self) -> Site:
        seen, recipe = self.seen, self.recipe
        if len(self.pairs) > 1:
            errors, are_estimates = screened_losses(self.rows(), self.matrix(), seen.bias, self.pairs, recipe.loss)
            self._estimated = {pair for pair, is_estimate in zip(self.pairs, are_estimates, strict=True) if is_estimate}
            self.settle(dict(zip(self.pairs, errors.tolist(), strict=True)))
        input, weight = self.pairs[0]
        site = replace(self.site, input=input, options=self._options())
        if site.address.kind != "activation":
            site = replace(site, weight=weight)
        if recipe.rounding == "stochastic":
            site = replace(site, seed=xxhash.xxh32_intdigest(f"{recipe.seed} {site.layer}".encode()))
        if seen.weight is None:
            return site
        if not (self._ties and input and has_integer_kernels(recipe)):
            return self._refined(site, weight)
        weight = weight if seen.bias is None else with_room_for_bias(weight, input, seen.bias)
        site = self._refined(replace(site, weight=weight, output=self._ties.outputs.get(site.address)), weight)
        return with_whole_bias(site, seen.bias)

    def _refined(self, site: Site, weight: Quantization) -> Site:
        # A computed weight may differ at run time, and stored codes would silently replace it.
        if self.recipe.compensation and self.seen.is_constant:
            feedback = gptq.feedback_for(site, self.rows(), self._moments, self.recipe.bias_correction)
            stored = gptq.compensated(feedback, self.matrix(), weight)
            site = replace(site, weight=stored.how, codes=stored.codes.cpu())
        if self.recipe.bias_correction:
            shift = refinements.bias_shift(site, self.seen.rows or self.rows(), self.seen.matrix())
            site = replace(site, bias_shift=shift)
        return site


def _formats_of(pair: Pair) -> tuple[object, ...]:
    return tuple(side and (side.format, side.group_size, side.scale_format) for side in pair)


def _each_alone(cost: Selector, pairs: list[Pair], input: Operand, weight: Operand) -> dict[Pair, float]:
    cached = cache(cost)
    return {(a, b): (cached(input, a) if a else 0) + cached(weight, b) for a, b in pairs}
