"""Scale rules. Each gives the magnitudes worth trying as the top of a tensor's range, which goes to `Format.target`."""

from collections.abc import Callable
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from .codecs import simulate
from .formats import Format, get_format
from .observers import Distribution
from .plan import Quantization
from .recipes import Recipe
from .rounding import scale_from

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
            self.unit, self.peak = (peaks, 1.0) if per_channel else (self.unit, float(peaks.max()))
        else:
            self.peak = source.peak if source else 0.0

    @cached_property
    def distribution(self) -> Distribution:
        if not isinstance(self.source, Tensor):
            assert self.source is not None
            return self.source
        if not self.per_channel:
            return Distribution.of(self.source)
        return Distribution.of(self.source.flatten(0, 1) / self.unit.where(self.unit > 0, 1)[:, None].to(self.source))

    @property
    def is_signed(self) -> bool:
        return (
            bool(self.source.min() < 0) if isinstance(self.source, Tensor) else not self.source or self.source.is_signed
        )

    def common_scale(self, how: Quantization) -> float | None:
        """The scale that goes with `distribution`."""
        if not isinstance(how.scale, Tensor):
            return how.scale
        return float(how.scale[self.unit.argmax()] / self.unit.max()) if self.unit.any() else 1.0


def rounding_error(distribution: Distribution, format: Format, scales: Tensor) -> Tensor:
    """The mean squared error at each scale."""
    values = distribution.values.expand(len(scales), -1).contiguous()
    return distribution.mean((simulate(values, format, scales[:, None]) - values).double().square())


def _moving_average(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    return [reduce(lambda average, peak: 0.99 * average + 0.01 * peak, operand.distribution.batch_peaks)]


def _percentile(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    """Of the magnitudes, as numpy.percentile interpolates it, to within a bin."""
    magnitudes, order = operand.distribution.values.abs().sort()
    ends = operand.distribution.counts[order].cumsum(0).numpy()
    rank = (ends[-1] - 1) * recipe.percentile / 100
    neighbours = magnitudes.numpy()[np.searchsorted(ends, [np.floor(rank), np.ceil(rank)], "right")]
    top = float(np.interp(rank % 1, [0, 1], neighbours))
    return [top if top > 0 and recipe.percentile < 100 else operand.peak]


def _clip(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    tops = _CLIP_RATIOS * operand.peak
    return [float(tops[rounding_error(operand.distribution, format, scale_from(tops, format.name)).argmin()])]


def _guarded_clip(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    """Like `_clip`, but expecting the odd input beyond the calibrated range, so it may leave headroom instead."""
    scales = scale_from(tops := _GUARDED_RATIOS * operand.peak, format.name)
    usual, surprising = (rounding_error(operand.distribution, format, scales / gain) for gain in (1, _SURPRISE))
    return [float(tops[(usual + _SURPRISE_CHANCE * _SURPRISE**2 * surprising).argmin()])]


def _ofmr(operand: Operand, format: Format, recipe: Recipe) -> list[float]:
    centre = format.target if format.name == "hif8" and not operand.per_channel else operand.peak
    return [centre * 2.0**exponent for exponent in _OFMR_EXPONENTS]


SCALE_RULES: dict[str, Callable[[Operand, Format, Recipe], list[float]]] = {
    "minmax": lambda operand, format, recipe: [operand.peak],
    "one": lambda operand, format, recipe: [format.target],
    "moving_average": _moving_average,
    "percentile": _percentile,
    "clip": _clip,
    "guarded_clip": _guarded_clip,
    "ofmr": _ofmr,
}


def usable(names: tuple[str, ...], operand: Operand) -> list[str]:
    """An unsigned format would erase negative values, so there it drops out, or gives way to INT8."""
    return [name for name in names if get_format(name).min < 0 or not operand.is_signed] or ["int8"]


def candidates(
    operand: Operand, names: tuple[str, ...], rule: str, recipe: Recipe, dynamic: bool = False
) -> list[Quantization]:
    found = []
    for format in map(get_format, usable(names, operand)):
        if format.block_scale_format:
            top = (operand.unit * operand.peak).max()
            found.append(Quantization(format.name, None if dynamic or not top else float(scale_from(top, format.name))))
        elif format.block or dynamic:
            found.append(Quantization(format.name, None))
        else:
            for top in torch.tensor(SCALE_RULES[rule](operand, format, recipe)):
                scale = scale_from(top if rule == "one" else top * operand.unit, format.name)
                found.append(Quantization(format.name, scale if scale.ndim else float(scale)))
    return found
