"""The one rounding rule, and the CPU loops that Numba compiles from it.

The rule runs unchanged on tensors of any device. It shares this file with its loops because Numba's disk cache
only notices changes to a loop's own file.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit, prange, types
from numba.extending import overload, register_jitable

from .formats import Format
from .intrinsics import bit_and, bits_of, copysign, float_from_bits, narrow, pointer, where, widen

NO_CODE = 0x100  # in a table of codes: the format cannot hold this value
_COMPILE = {"cache": True, "error_model": "numpy"}
_inlined = register_jitable(forceinline=True, error_model="numpy")


class Grid(NamedTuple):
    """A format's constants in the arithmetic's own type: 0-d tensors, or float32 scalars in a compiled loop."""

    low: Any
    high: Any
    relative_step: Any
    min_step: Any
    flush_below: Any
    zero: Any  # adding it turns -0 into 0 in a format that has no -0
    tapers: Any
    shifter: Any  # adding step * shifter pushes the bits below one step out of the mantissa
    infinity: Any
    smallest_normal: Any
    one: Any
    is_tapered: Any
    ties_away: Any
    ties_alternate: Any  # with no mantissa bits, the even code is the upper one in every other binade


def grid_constants(format: Format, dtype: type, *, saturate: bool = True) -> np.ndarray:
    """The numbers of a Grid, packed for `unpack_grid`."""
    low, high = format.min, format.max
    if not saturate:
        # One more step shows which inputs overflow.
        last_step = max(2.0 ** (math.frexp(high)[1] - 1 - format.mantissa_bits), format.min_step)
        high += last_step * 2 ** sum(2.0**taper <= high for taper in format.tapers)
        low = -high
    has_minus_zero = any(
        value == 0 and math.copysign(1, value) < 0 for value in format.code_values if value is not None
    )
    tapers = [2.0**taper for taper in format.tapers] + [math.inf] * (3 - len(format.tapers))
    info: np.finfo = np.finfo(dtype)
    numbers = [
        low,
        high,
        2.0**-format.mantissa_bits,
        format.min_step,
        format.flush_below,
        -0.0 if has_minus_zero else 0.0,
    ]
    return np.array([*numbers, *tapers, 1 / info.eps, math.inf, info.smallest_normal, 1, *grid_flags(format)], dtype)


def grid_flags(format: Format) -> tuple[bool, bool, bool]:
    return bool(format.tapers), format.ties_away, format.mantissa_bits == 0


@_inlined
def unpack_grid(c: Any, flags: tuple[Any, Any, Any]) -> Grid:
    return Grid(c[0], c[1], c[2], c[3], c[4], c[5], (c[6], c[7], c[8]), c[9], c[10], c[11], c[12], *flags)


@_inlined
def clip(x: Any, grid: Grid) -> Any:
    """Saturate and flush. Each comparison is false for NaN, which therefore passes."""
    x = where(x > grid.high, grid.high, x)
    x = where(x < grid.low, grid.low, x)
    return where(abs(x) < grid.flush_below, copysign(grid.zero, x), x)


@_inlined
def _taper(step: Any, binade: Any, taper: Any, one: Any) -> Any:
    return where((binade >= taper) | (binade <= one / taper), step + step, step)


@_inlined
def step_at(x: Any, grid: Grid) -> Any:
    """The distance between the format's values around x: the paper's resolution r."""
    binade = bit_and(x, grid.infinity)
    step = binade * grid.relative_step
    if grid.is_tapered:
        step = _taper(step, binade, grid.tapers[0], grid.one)
        step = _taper(step, binade, grid.tapers[1], grid.one)
        step = _taper(step, binade, grid.tapers[2], grid.one)
    return where(step > grid.min_step, step, grid.min_step)


@_inlined
def round_to_grid(x: Any, grid: Grid) -> Any:
    """round(clip(x) / r) * r."""
    x = clip(x, grid)
    magnitude, step = abs(x), step_at(x, grid)
    shift = step * grid.shifter
    if grid.ties_alternate:
        is_odd_binade = bit_and(step, grid.smallest_normal) != bit_and(grid.min_step, grid.smallest_normal)
        shift = where(is_odd_binade, shift + step, shift)
    rounded = (magnitude + shift) - shift
    if grid.ties_away:
        shortfall = magnitude - rounded
        rounded = where(shortfall + shortfall == step, rounded + step, rounded)
    return copysign(rounded, x) + grid.zero


def _convert(element: Any, scale: Any, grid: Grid, table: int, like: Any) -> Any:
    """One element's result, and its NO_CODE bit. uint8 in is `decode`, uint8 out is `encode`."""


@overload(_convert, jit_options={"forceinline": True, "error_model": "numpy"})
def _convert_by_type(element: Any, scale: Any, grid: Grid, table: int, like: Any) -> Any:
    def decode(element: Any, scale: Any, grid: Grid, table: int, like: Any) -> Any:
        # A value of 8 bits or fewer is a bfloat16, so the low half of its entry is free to mark an unused code.
        entry = pointer(table, np.uint32(0))[element]
        return float_from_bits(entry) * scale, entry

    def encode(element: Any, scale: Any, grid: Grid, table: int, like: Any) -> Any:
        code = pointer(table, np.uint32(0))[bits_of(round_to_grid(widen(element) / scale, grid)) >> 16]
        return np.uint8(code), code

    def fake_quantize(element: Any, scale: Any, grid: Grid, table: int, like: Any) -> Any:
        return narrow(round_to_grid(widen(element) / scale, grid) * scale, like), np.uint32(0)

    return decode if element == types.uint8 else encode if like == types.uint8 else fake_quantize


@_inlined
def _convert_span(
    source: Any, target: Any, start: int, stop: int, scale: Any, layout: Any, grid: Grid, table: int
) -> Any:
    scales, channels, run = pointer(layout[0], np.float32(0)), layout[1], layout[2]
    channel, offset = start // run % channels, start % run
    marks = np.uint32(0)
    while start < stop:
        if run == 1 and channels > 1:
            count = min(channels - channel, stop - start)
            for i in range(count):
                target[start + i], mark = _convert(source[start + i], scales[channel + i], grid, table, target[0])
                marks = np.uint32(marks | mark)
            channel = 0
        else:
            count = min(run - offset, stop - start)
            shared = scales[channel] if channels > 1 else scale
            for i in range(count):
                target[start + i], mark = _convert(source[start + i], shared, grid, table, target[0])
                marks = np.uint32(marks | mark)
            channel, offset = (channel + 1 if channel + 1 < channels else 0), 0
        start += count
    return marks


@njit(**_COMPILE)
def convert(
    source: int, source_like: Any, target: int, target_like: Any, start: int, stop: int,
    scale: float, scales: int, channels: int, run: int, constants: np.ndarray, table: int,
) -> bool:  # fmt: skip
    """Convert elements start..stop between two addresses, and say whether one had no code or no value.

    Element i takes scales[i // run % channels], or `scale` when there is one channel.
    """
    span = (pointer(source, source_like), pointer(target, target_like), start, stop)
    layout, flags = (scales, channels, run), (constants[13] > 0, constants[14] > 0, constants[15] > 0)
    # Literal flags compile to loops without the rare branches.
    if flags == (False, False, False):
        marks = _convert_span(*span, np.float32(scale), layout, unpack_grid(constants, (False, False, False)), table)
    else:
        marks = _convert_span(*span, np.float32(scale), layout, unpack_grid(constants, flags), table)
    return bool(marks & NO_CODE)


@njit(parallel=True, **_COMPILE)
def convert_in_parallel(
    source: int, source_like: Any, target: int, target_like: Any, threads: int, size: int,
    scale: float, scales: int, channels: int, run: int, constants: np.ndarray, table: int,
) -> bool:  # fmt: skip
    share = (size // threads // 64 + 1) * 64
    failures = 0
    for part in prange(threads):
        start = np.int64(part) * share
        stop = min(start + share, size)
        failures += convert(
            source, source_like, target, target_like, start, stop, scale, scales, channels, run, constants, table
        )
    return failures > 0
