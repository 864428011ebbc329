"""The one rounding rule. It runs unchanged on tensors, on the CPU's vectors (`cpu`) and in Triton (`cuda`)."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ..formats import Format

NO_CODE = 0x100  # in a table of codes or values: the format has none here
# Each is True or None. Numba tells those apart by type, so a loop holds only the branches that its format takes.
Flags = tuple[bool | None, ...]
SCALE_FLAGS: Flags = (None, None, True, None, None, None)  # of a block scale's minifloat, which is never negative


def bits_of(x: Any) -> Any:
    return x.view(torch.int64 if x.dtype == torch.float64 else torch.int32)


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return chosen.where(condition, otherwise)


def divide(x: Any, divisor: Any) -> Any:
    """Correctly rounded, which Triton's operator is not."""
    return x / divisor


def bit_and(x: Any, mask: Any) -> Any:
    """AND the bit patterns of two floats. With a mask of Inf, this is the power of two at or below |x|."""
    return (bits_of(x) & bits_of(mask)).view(x.dtype)


def bit_or(x: Any, bits: Any) -> Any:
    return (bits_of(x) | bits_of(bits)).view(x.dtype)


def floats_between(x: Any, origin: Any) -> Any:
    """The difference of two bit patterns, as a float: 1 / eps for each binade."""
    return (bits_of(x) - bits_of(origin)).to(x.dtype)


class Grid(NamedTuple):
    """A format's constants in the arithmetic's own type: 0-d tensors, or their like in a kernel."""

    low: Any
    high: Any
    relative_step: Any
    min_step: Any
    flush_below: Any
    zero: Any  # -0 in a format that has one, so that it masks the sign of a zero
    taper_start: Any  # in `floats_between` from 1: half way to where the first mantissa bit is lost
    min_block_scale: Any
    max_block_scale: Any
    shifter: Any  # adding step * shifter pushes the bits below one step out of the mantissa
    infinity: Any
    smallest_normal: Any
    last_bit: Any
    one: Any
    flushes: Any
    has_minus_zero: Any
    is_floating: Any
    is_tapered: Any
    ties_away: Any
    ties_alternate: Any  # with no mantissa bits, the even code is the upper one in every other binade


GRID_NUMBERS = Grid._fields.index("flushes")


def grid_constants(format: Format, dtype: type, *, saturate: bool = True) -> np.ndarray:
    """The numbers of a Grid, packed for `unpack_grid`."""
    low, high = format.min, format.max
    if not saturate:
        # One more step shows which inputs overflow.
        low, high = low - format.step_at(-low), high + format.step_at(high)
    info: np.finfo = np.finfo(dtype)
    steps = (2.0**-format.mantissa_bits, format.min_step, format.flush_below, -0.0 if _has_minus_zero(format) else 0.0)
    taper_start = format.taper / 2 / info.eps
    block_scales = (2.0**-149, math.inf) if format.block_scale_format else (2.0**-127, 2.0**127)
    arithmetic = (1.5 / info.eps, math.inf, info.smallest_normal, info.smallest_subnormal, 1)
    return np.array([low, high, *steps, taper_start, *block_scales, *arithmetic], dtype)


def _has_minus_zero(format: Format) -> bool:
    return any(value == 0 and math.copysign(1, value) < 0 for value in format.code_values)


@cache
def grid_flags(format: Format) -> Flags:
    ties_alternate = format.mantissa_bits == 0 and not (format.ties_away or format.is_integer)
    flags = format.flush_below > 0, _has_minus_zero(format), not format.is_integer, format.taper > 0, format.ties_away
    return tuple(flag or None for flag in (*flags, ties_alternate))


def unpack_grid(constants: Any, flags: Flags) -> Grid:
    return Grid(*[constants[i] for i in range(GRID_NUMBERS)], *flags)


def clip_magnitude(x: Any, grid: Grid) -> Any:
    """Saturate from above, and flush. Each comparison is false for NaN, which therefore passes."""
    x = where(x > grid.high, grid.high, x)
    if grid.flushes is not None:
        x = where(abs(x) < grid.flush_below, bit_and(x, grid.zero), x)
    return x


def clip(x: Any, grid: Grid) -> Any:
    return clip_magnitude(where(x < grid.low, grid.low, x), grid)


def step_at(x: Any, grid: Grid, factor: Any) -> Any:
    """The distance between the format's values around x, the paper's r, times a `factor` that costs a loop nothing."""
    step = grid.min_step * factor
    if grid.is_floating is not None:
        binade, relative_step = bit_and(x, grid.infinity), grid.relative_step * factor
        if grid.is_tapered is not None:
            # Over taper_start, this is 2 |e| / taper rounded down to a power of two.
            widening = bit_and(floats_between(binade, grid.one), grid.infinity)
            widening = where(widening > grid.taper_start, widening, grid.taper_start)
            relative_step = divide(relative_step, grid.taper_start) * widening
        step = where(binade * relative_step > step, binade * relative_step, step)
    return step


def shifted(x: Any, grid: Grid) -> Any:
    """A clipped x plus an offset so large that the sum's last bit is one step, and that offset."""
    offset = step_at(x, grid, grid.shifter)
    if grid.ties_alternate is not None:
        step = step_at(x, grid, grid.one)
        is_odd_binade = bit_and(step, grid.smallest_normal) != bit_and(grid.min_step, grid.smallest_normal)
        offset = where(is_odd_binade, offset + step, offset)
    if grid.ties_away is not None:
        # A tie's last bit is 0, so this lifts it just past half way and carries nothing else across.
        x = bit_or(x, grid.last_bit)
    return x + offset, offset


def round_to_grid(x: Any, grid: Grid) -> Any:
    """round(clip(x) / r) * r."""
    x = clip(x, grid)
    total, offset = shifted(x, grid)
    rounded = total - offset
    if grid.has_minus_zero is not None:
        rounded = bit_or(rounded, bit_and(x, grid.zero))
    return rounded


def block_scale(peak: Any, grid: Grid, scale_grid: Any, tensor_scale: Any) -> Any:
    """The scale of a block with this largest magnitude: a power of two, or a value of `scale_grid`, scaled."""
    if tensor_scale is None:
        # From the bits, since in float32 floor(log2(127.99999)) is 7.
        scale = divide(bit_and(peak, grid.infinity), bit_and(grid.high, grid.infinity))
    else:
        scale = round_to_grid(divide(divide(peak, grid.high), tensor_scale), scale_grid)
        scale = where(scale > scale_grid.min_step, scale, scale_grid.min_step) * tensor_scale
    scale = where(scale > grid.min_block_scale, scale, grid.min_block_scale)
    return where(scale < grid.max_block_scale, scale, grid.max_block_scale)


def tensor_scale_for(peak: Any, target: Any) -> Any:
    """peak / target, or 1 in place of 0."""
    scale = divide(peak, target)
    return scale + (scale == 0)
