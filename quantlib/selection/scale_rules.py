"""Scale rules. Each gives the magnitudes worth trying as the top of a tensor's range, which goes to `Format.target`."""

from collections.abc import Callable
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from ..calibration.observers import Distribution
from ..codecs import simulate
from ..formats import Format
from ..plan import Quantization
from ..plan.quantization import scale_from
from ..recipes import Recipe

_CLIP_RATIOS = torch.arange(100, 20, -1) / 100
_GUARDED_RATIOS = 2 ** (torch.arange(-16, 17) / 8)
_SURPRISE, _SURPRISE_CHANCE = 2, 0.005
_OFMR_EXPONENTS = sorted(range(-5, 6), key=abs)  # a tie goes to the one nearest the centre


class Operand:
    """One factor of a site. A weight's histogram is made only if a rule or a selector asks for it."""

    def __init__(self, source: Distribution | Tensor | None, per_channel: bool = False) -> None:
        self.source, self.per_channel = source, per_channel
        # With a scale per output channel, the rules see each channel in units of its own peak.
        self.unit = torch.ones(())
        if isinstance(source, Tensor):
            peaks = torch.maximum(source.amax(-1), -source.amin(-1)).flatten().cpu()
            self.peak = 1.0 if per_channel else float(peaks.max())
            self.unit = peaks if per_channel else self.unit
        else:
            self.peak = source.peak if source else 0.0

    @cached_property
    def distribution(self) -> Distribution:
        if not isinstance(self.source, Tensor):
            assert self.source is not None
            return self.source
        if not self.per_channel:
            return Distribution.of(self.source)
        units = self.unit.where(self.unit > 0, 1).to(self.source)
        return Distribution.of(self.source.flatten(0, 1) / units[:, None])

    @property
    def is_signed(self) -> bool:
        if isinstance(self.source, Tensor):
            return bool(self.source.min() < 0)
        return self.source is None or self.source.is_signed

    def common_scale(self, how: Quantization) -> float | None:
        """The scale that goes with `distribution`."""
        if not isinstance(how.scale, Tensor):
            return how.scale
        return float(how.scale[self.unit.argmax()] / self.unit.max()) if self.unit.any() else 1.0


def rounding_error(distribution: Distribution, format: Format, scales: Tensor) -> Tensor:
    """The mean squared error at each scale."""
    values = distribution.values.expand(len(scales), -1).contiguous()
    return distribution.mean((simulate(values, format, scales[:, None]) - values).double().square())


ScaleRule = Callable[[Operand, Format, Recipe], list[float]]
SCALE_RULES: dict[str, ScaleRule] = {}


def scale_rule(rule: ScaleRule) -> ScaleRule:
    """Make a function a choice for `input_scale` and `weight_scale`, under its own name."""
    SCALE_RULES[rule.__name__] = rule
    return rule


@scale_rule
def minmax(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    return [operand.peak]


@scale_rule
def one(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    return [format.target]


@scale_rule
def moving_average(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    return [reduce(lambda average, peak: 0.99 * average + 0.01 * peak, operand.distribution.batch_peaks)]


@scale_rule
def percentile(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    """Of the magnitudes, as numpy.percentile interpolates it, to within a bin."""
    magnitudes, order = operand.distribution.values.abs().sort()
    ends = operand.distribution.counts[order].cumsum(0).numpy()
    rank = (ends[-1] - 1) * recipe.percentile / 100
    neighbours = magnitudes.numpy()[np.searchsorted(ends, [np.floor(rank), np.ceil(rank)], "right")]
    top = float(np.interp(rank % 1, [0, 1], neighbours))
    return [top if top > 0 and recipe.percentile < 100 else operand.peak]


@scale_rule
def clip(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    tops = _CLIP_RATIOS * operand.peak
    errors = rounding_error(operand.distribution, format, scale_from(tops, format))
    return [float(tops[errors.argmin()])]


@scale_rule
def guarded_clip(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    """Like `clip`, but expecting the odd input beyond the calibrated range, so it may leave headroom instead."""
    tops = _GUARDED_RATIOS * operand.peak
    scales = scale_from(tops, format)
    expected = rounding_error(operand.distribution, format, scales)
    if not operand.distribution.has_ceiling:
        surprising = rounding_error(operand.distribution, format, scales / _SURPRISE)
        expected = expected + _SURPRISE_CHANCE * _SURPRISE**2 * surprising
    return [float(tops[expected.argmin()])]


@scale_rule
def ofmr(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    is_unscaled = format.taper and not operand.per_channel  # HiFloat8 is most precise around 1
    centre = format.target if is_unscaled else operand.peak
    return [centre * 2.0**exponent for exponent in _OFMR_EXPONENTS]
