"""The one rounding rule, and the CPU loops that Numba compiles from it.

The rule runs unchanged on tensors of any device. It shares this file with its loops because Numba's disk cache
only notices changes to a loop's own file.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import njit, prange, types
from numba.extending import overload, register_jitable

from .formats import Format
from .intrinsics import (
    INFINITY_BITS,
    MAGNITUDE_BITS,
    advance,
    bit_and,
    bit_or,
    bits_of,
    defer,
    divide,
    fill,
    float_from_bits,
    floats_between,
    largest_magnitude,
    load,
    narrow,
    pointer,
    run_task,
    shift,
    stack_floats,
    store,
    where,
    widen,
)

NO_CODE = 0x100  # in a table of codes: the format cannot hold this value
_TILE = 2048  # elements whose block scales are found together, while they are in the first-level cache
_INLINE = {"forceinline": True, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_inlined = register_jitable(**_INLINE)
_loop = register_jitable(**_INLINE | {"forceinline": False})

# Each is True or None. Numba tells those apart by type, so a loop holds only the branches that its format takes.
Flags = tuple[bool | None, ...]


class Grid(NamedTuple):
    """A format's constants in the arithmetic's own type: 0-d tensors, or float32 scalars in a compiled loop."""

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


def grid_constants(format: Format, dtype: type, *, saturate: bool = True) -> np.ndarray:
    """The numbers of a Grid, packed for `unpack_grid`."""
    low, high = format.min, format.max
    if not saturate:
        # One more step shows which inputs overflow.
        exponent = math.frexp(high)[1] - 1
        lost_bits = (exponent // format.taper).bit_length() if format.taper else 0
        high += max(2.0 ** (exponent - format.mantissa_bits + lost_bits), format.min_step)
        low = -high
    info: np.finfo = np.finfo(dtype)
    steps = (2.0**-format.mantissa_bits, format.min_step, format.flush_below, -0.0 if _has_minus_zero(format) else 0.0)
    taper_start = format.taper / 2 / info.eps
    block_scales = (2.0**-149, math.inf) if format.block_scale_format else (2.0**-127, 2.0**127)
    arithmetic = (1.5 / info.eps, math.inf, info.smallest_normal, info.smallest_subnormal, 1)
    return np.array([low, high, *steps, taper_start, *block_scales, *arithmetic], dtype)


def _has_minus_zero(format: Format) -> bool:
    return any(value == 0 and math.copysign(1, value) < 0 for value in format.code_values)


def grid_flags(format: Format) -> Flags:
    ties_alternate = format.mantissa_bits == 0 and not format.ties_away
    flags = format.flush_below > 0, _has_minus_zero(format), not format.is_integer, format.taper > 0, format.ties_away
    return tuple(flag or None for flag in (*flags, ties_alternate))


@_inlined
def unpack_grid(c: Any, flags: Flags) -> Grid:
    return Grid(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9], c[10], c[11], c[12], c[13], *flags)


@_inlined
def clip(x: Any, grid: Grid) -> Any:
    """Saturate and flush. Each comparison is false for NaN, which therefore passes."""
    x = where(x > grid.high, grid.high, x)
    x = where(x < grid.low, grid.low, x)
    if grid.flushes is not None:
        x = where(abs(x) < grid.flush_below, bit_and(x, grid.zero), x)
    return x


@_inlined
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


@_inlined
def round_to_grid(x: Any, grid: Grid) -> Any:
    """round(clip(x) / r) * r."""
    x = clip(x, grid)
    offset = step_at(x, grid, grid.shifter)
    if grid.ties_alternate is not None:
        step = step_at(x, grid, grid.one)
        is_odd_binade = bit_and(step, grid.smallest_normal) != bit_and(grid.min_step, grid.smallest_normal)
        offset = where(is_odd_binade, offset + step, offset)
    if grid.ties_away is not None:
        # A tie's last bit is 0, so this lifts it just past half way and carries nothing else across.
        x = bit_or(x, grid.last_bit)
    rounded = (x + offset) - offset
    if grid.has_minus_zero is not None:
        rounded = bit_or(rounded, bit_and(x, grid.zero))
    return rounded


@_inlined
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


class Coding(NamedTuple):
    """How integers and minifloats count their values, which is several times faster than a table of codes."""

    first_normal: np.float32
    dropped_bits: np.int32  # of float32's mantissa
    largest_code: np.int32
    first_negative_code: np.int32
    # A code's negative is (code ^ flip) + carry, in sign-and-magnitude as in two's complement.
    flip: np.int32
    carry: np.int32


@cache
def coding_of(format: Format) -> Coding:
    count = len(format.code_values)
    negation = (count - 1, 1) if format.is_integer else (count // 2, 0)
    numbers = (23 - format.mantissa_bits, format.code_values.index(format.max), count // 2 if format.min else 256)
    return Coding(np.float32(format.min_step * 2**format.mantissa_bits), *map(np.int32, (*numbers, *negation)))


def _convert(element: Any, scale: Any, grid: Grid, codes: Coding | int | None, like: Any) -> Any:
    """One element's result, and NO_CODE if `codes` has none. uint8 in is `decode`, uint8 out is `encode`.

    `codes` is a Coding, which knows only finite values, or the address of a table, where `_convert_run` finds a code.
    """


@overload(_convert, jit_options=_INLINE, strict=False)
def _convert_by_type(element: Any, scale: Any, grid: Any, codes: Any, like: Any) -> Any:
    def fake_quantize(element: Any, scale: Any, grid: Grid, codes: None, like: Any) -> Any:
        return narrow(round_to_grid(widen(element) / scale, grid) * scale, like), np.int32(0)

    def round_only(element: Any, scale: Any, grid: Grid, codes: int, like: Any) -> Any:
        return round_to_grid(widen(element) / scale, grid), np.int32(0)

    def decode_by_table(element: Any, scale: Any, grid: Grid, codes: int, like: Any) -> Any:
        # A value of 8 bits or fewer is a bfloat16, so the low half of its entry is free to mark an unused code.
        entry = load(pointer(codes, np.int32(0)), element)
        return float_from_bits(entry) * scale, entry

    def encode(element: Any, scale: Any, grid: Grid, codes: Coding, like: Any) -> Any:
        value = round_to_grid(widen(element) / scale, grid)
        # Subnormals move up into the first normal binade and normals double, so that the float's bits count codes.
        lifted = abs(value) + where(abs(value) < codes.first_normal, codes.first_normal, abs(value))
        code = shift(bits_of(lifted) - bits_of(codes.first_normal), 0, codes.dropped_bits)
        signed = where(np.int32(bits_of(value)) < 0, np.int32((code ^ codes.flip) + codes.carry), code)
        return np.uint8(signed), np.int32(-(value != value))

    def decode(element: Any, scale: Any, grid: Grid, codes: Coding, like: Any) -> Any:
        code = np.int32(element)
        is_negative = code >= codes.first_negative_code
        code = where(is_negative, np.int32((code ^ codes.flip) + codes.carry), code)
        lifted = float_from_bits(shift(code, codes.dropped_bits, 0) + bits_of(codes.first_normal))
        half = lifted * np.float32(0.5)
        value = lifted - where(half > codes.first_normal, half, codes.first_normal)
        is_unused = code > codes.largest_code
        if grid.flushes is not None:
            is_unused |= (code > 0) & (value < grid.flush_below)
        return where(is_negative, -value, value) * scale, np.int32(-is_unused)

    has_table = isinstance(codes, types.Integer)
    if element == types.uint8:
        return decode_by_table if has_table else decode
    return round_only if has_table else encode if like == types.uint8 else fake_quantize


def _convert_run(source: Any, target: Any, count: int, scales: Any, grid: Grid, codes: Any) -> Any:
    """`_convert` for `count` neighbours, with one scale or a pointer to a scale for each."""


@overload(_convert_run, jit_options=_INLINE, strict=False)
def _convert_run_by_type(source: Any, target: Any, count: Any, scales: Any, grid: Any, codes: Any) -> Any:
    def directly(source: Any, target: Any, count: int, scales: Any, grid: Grid, codes: Any) -> Any:
        marks = np.int32(0)
        for i in range(count):
            result, mark = _convert(load(source, i), load(scales, i), grid, codes, target[0])
            store(target, i, result)
            marks = np.int32(marks | mark)
        return marks & NO_CODE

    def round_then_look_up(source: Any, target: Any, count: int, scales: Any, grid: Grid, codes: int) -> Any:
        # In one loop with the look-up, LLVM would leave the rounding scalar too.
        rounded, table, marks = stack_floats(_TILE), pointer(codes, np.int32(0)), 0
        for first in range(0, count, _TILE):
            size = min(_TILE, count - first)
            _convert_run(advance(source, first), rounded, size, advance(scales, first), grid, codes)
            for i in range(size):
                code = table[bits_of(rounded[i]) >> 16]
                target[first + i], marks = code, marks | code
        return marks & NO_CODE

    return round_then_look_up if isinstance(codes, types.Integer) and target.dtype == types.uint8 else directly


@cache
def compiled(function: Callable[..., int]) -> Callable[..., int]:
    """Compile a `_loop` of (start, stop, ...) to one of (memory, stop, ...).

    With a `memory` of 0 it runs from 0 to `stop`. With the address of some scratch memory it returns a task for
    `run_in_parallel` instead. The disk cache's key holds `function` pickled, which is stable only while the
    function keeps its name in this module, so this cannot be a decorator.
    """

    def run_or_defer(memory: int, stop: int, *arguments: Any) -> int:
        return defer(function, memory, arguments) if memory else function(0, stop, *arguments)

    # Numba names cache files and symbols after this.
    run_or_defer.__qualname__ = f"run_{function.__name__}"
    return njit(cache=True, no_cfunc_wrapper=True)(run_or_defer)


@njit(cache=True, parallel=True)
def run_in_parallel(task: int, memory: int, threads: int, stop: int) -> int:
    """The largest of the threads' results."""
    share, largest = stop // threads + 1, 0
    for part in prange(threads):
        start = min(share * types.int64(part), stop)
        largest = max(largest, run_task(task, start, min(start + share, stop), memory))
    return largest


@_loop
def convert(
    start: int, stop: int, source: int, source_like: Any, target: int, target_like: Any,
    constants: int, flags: Flags, codes: Any, scale: float,
) -> int:  # fmt: skip
    """Convert elements start..stop between two addresses. The result is NO_CODE if `codes` lacks one of them."""
    grid = unpack_grid(pointer(constants, np.float32(0)), flags)
    sources, targets = advance(pointer(source, source_like), start), advance(pointer(target, target_like), start)
    return _convert_run(sources, targets, stop - start, np.float32(scale), grid, codes)


@_loop
def convert_channels(
    start: int, stop: int, source: int, source_like: Any, target: int, target_like: Any,
    constants: int, flags: Flags, codes: Any, scale_address: int, channels: int, run: int,
) -> int:  # fmt: skip
    """`convert`, where element i takes the scale at i // run % channels."""
    grid, scales = unpack_grid(pointer(constants, np.float32(0)), flags), pointer(scale_address, np.float32(0))
    channel, offset, marks = start // run % channels, start % run, 0
    while start < stop:
        sources, targets = advance(pointer(source, source_like), start), advance(pointer(target, target_like), start)
        if run == 1:
            count = min(channels - channel, stop - start)
            marks |= _convert_run(sources, targets, count, advance(scales, channel), grid, codes)
            channel = 0
        else:
            count = min(run - offset, stop - start)
            marks |= _convert_run(sources, targets, count, scales[channel], grid, codes)
            channel, offset = (channel + 1 if channel + 1 < channels else 0), 0
        start += count
    return marks


@_inlined
def _finite_magnitude(element: Any) -> Any:
    """As bits, which sort as the magnitudes do. NaN and Inf count as 0."""
    bits = np.int32(bits_of(widen(element)) & MAGNITUDE_BITS)
    return where(bits < np.int32(INFINITY_BITS), bits, np.int32(0))


@_inlined
def _finite_peak(sources: Any, start: int, stop: int) -> Any:
    peak = np.int32(0)
    for i in range(start, stop):
        peak = max(peak, _finite_magnitude(sources[i]))
    return peak


@_loop
def finite_peak(start: int, stop: int, source: int, like: Any) -> Any:
    """The float32 bits of the largest finite magnitude."""
    return _finite_peak(pointer(source, like), start, stop)


@_inlined
def _scale_grid(constants: int | None) -> Grid | None:
    flags = (None, None, True, None, None, None)  # of a minifloat, as far as positive values go
    return None if constants is None else unpack_grid(pointer(constants, np.float32(0)), flags)


@_loop
def round_adjacent_blocks(
    start: int, stop: int, source: int, target: int, like: Any, constants: int, flags: Flags,
    scale_constants: int | None, tensor_scale: Any, lanes: tuple[bool, ...], length: int,
) -> int:  # fmt: skip
    """Round blocks start..stop of len(lanes) elements, in rows of `length` whose last block may be short."""
    grid, scale_grid = unpack_grid(pointer(constants, np.float32(0)), flags), _scale_grid(scale_constants)
    sources, targets, block = pointer(source, like), pointer(target, like), len(lanes)
    peaks, scales = stack_floats(_TILE), stack_floats(_TILE)
    per_row = -(-length // block)
    for first in range(start, stop, _TILE // block):
        count, first_column = min(_TILE // block, stop - first), first % per_row * block
        origin = first // per_row * length + first_column
        at, column = origin, first_column
        for i in range(count):
            size = min(block, length - column)
            if size == block:  # with a constant size, the load needs no mask
                peak = largest_magnitude(advance(sources, at), block, lanes)
            else:
                peak = largest_magnitude(advance(sources, at), size, lanes)
            peaks[i] = float_from_bits(peak if peak < INFINITY_BITS else _finite_peak(sources, at, at + size))
            at, column = at + size, column + size if column + size < length else 0
        for i in range(count):
            peaks[i] = block_scale(peaks[i], grid, scale_grid, tensor_scale)
        at, column = 0, first_column
        for i in range(count):
            size = min(block, length - column)
            fill(advance(scales, at), peaks[i], lanes)
            at, column = at + size, column + size if column + size < length else 0
        _convert_run(advance(sources, origin), advance(targets, origin), at, scales, grid, None)
    return 0


@_loop
def round_strided_blocks(
    start: int, stop: int, source: int, target: int, like: Any, constants: int, flags: Flags,
    scale_constants: int | None, tensor_scale: Any, block: int, length: int, stride: int,
) -> int:  # fmt: skip
    """The same for an axis whose neighbours are `stride` apart, where `stride` blocks lie side by side."""
    grid, scale_grid = unpack_grid(pointer(constants, np.float32(0)), flags), _scale_grid(scale_constants)
    sources, targets, scales = pointer(source, like), pointer(target, like), stack_floats(_TILE)
    per_row = -(-length // block)
    for slab in range(start, stop):
        column = slab % per_row * block
        origin, size = (slab // per_row * length + column) * stride, min(block, length - column)
        for first in range(origin, origin + stride, _TILE):
            count = min(_TILE, origin + stride - first)
            for i in range(count):
                scales[i] = 0
            for at in range(first, first + size * stride, stride):
                for i in range(count):
                    scales[i] = float_from_bits(max(np.int32(bits_of(scales[i])), _finite_magnitude(sources[at + i])))
            for i in range(count):
                scales[i] = block_scale(scales[i], grid, scale_grid, tensor_scale)
            for at in range(first, first + size * stride, stride):
                _convert_run(advance(sources, at), advance(targets, at), count, scales, grid, None)
    return 0
