"""The CPU's loops for element formats: uint8 in is `decode`, uint8 out is `encode`, and otherwise they round.

Each returns a mark, which exceeds INFINITY_BITS if some element had no code or value.
"""

from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch

from ...formats import Format
from ..rule import (
    NO_CODE,
    Flags,
    Grid,
    bit_or,
    bits_of,
    clip,
    clip_magnitude,
    round_to_grid,
    shifted,
    unpack_grid,
    where,
)
from .intrinsics import advance, in_vectors, inlined, loop, pointer
from .lanes import Elements, Lanes
from .searches import search_run

INFINITY_BITS = 0x7F800000
BY_RULE, BY_TABLE, BY_SEARCH = (True, None, None), (None, True, None), (None, None, True)
WIDTHS = (32, 8, 4, 1)


class Coding(NamedTuple):
    """How integers and minifloats count their values, which is several times faster than a table of codes."""

    first_normal: Any  # its float32 bits
    dropped_bits: Any  # of float32's mantissa
    largest_code: Any
    sign_bit: Any  # 0 in an unsigned format
    sign_distance: Any  # from float32's sign bit


def coding_constants(format: Format) -> np.ndarray:
    first_normal = np.float32(format.min_step * 2**format.mantissa_bits).view(np.int32)
    sign_bit = len(format.code_values) // 2 if format.min else 0
    largest_code = format.code_values.index(format.max)
    return np.array(Coding(first_normal, 23 - format.mantissa_bits, largest_code, sign_bit, 32 - format.bits), np.int32)


def _to_bytes(codes: Lanes, excess: Lanes) -> Lanes:
    """The low bytes of codes - excess."""
    if codes.width != 32:
        return (codes - excess).to(torch.uint8)
    # In this order, only the last shuffle crosses the halves of an AVX2 register.
    mixed = codes.view(torch.uint8).pick(16 * quad + 4 * lane for quad in (0, 2, 4, 6, 1, 3, 5, 7) for lane in range(4))
    return (mixed - excess.to(torch.uint8)).view(torch.int32).pick((0, 4, 1, 5, 2, 6, 3, 7))


def _encode(x: Lanes, grid: Grid, coding: Coding) -> tuple[Lanes, Lanes]:
    """The codes and the marks."""
    if grid.is_floating is None:
        total = bits_of(shifted(clip(x, grid), grid)[0])
        return (total & (total.like(-1) >> coding.sign_distance)).to(torch.uint8), total
    total, offset = map(bits_of, shifted(clip_magnitude(abs(x), grid), grid))
    # The sum's low bits count steps within a binade, and its exponent counts the binades.
    steps = total if grid.ties_alternate is None else total - offset
    signs = (bits_of(x) ^ bits_of(abs(x))) >> coding.sign_distance
    first_binade = bits_of(grid.min_step * grid.shifter) >> coding.dropped_bits
    return _to_bytes((total >> coding.dropped_bits) + steps + signs, first_binade), total


def _decode(codes: Lanes, grid: Grid, coding: Coding) -> tuple[Lanes, Lanes]:
    """The values and the marks. Inf and NaN count as unused codes."""
    if grid.is_floating is None:
        levels = (codes ^ coding.sign_bit) - coding.sign_bit
        values, ranks = levels.to(torch.float32) * grid.min_step, abs(levels)
    else:
        ranks, first_normal = codes & (coding.sign_bit ^ -1), coding.first_normal.view(torch.float32)
        as_normal = ((ranks << coding.dropped_bits) + bits_of(first_normal * 0.5)).view(torch.float32)
        as_subnormal = as_normal + as_normal - first_normal
        magnitudes = where(as_subnormal < as_normal, as_subnormal, as_normal)
        values = bit_or(magnitudes, (codes ^ ranks) << coding.sign_distance)
        if grid.flushes is not None:
            ranks = where((ranks > 0) & (magnitudes < grid.flush_below), ranks.like(NO_CODE), ranks)
    return values, ranks + (ranks.like(INFINITY_BITS) - coding.largest_code)


def _to_bfloat(even: Lanes, odd: Lanes) -> Lanes:
    """Interleave two vectors of floats, with ties to even. A NaN that came from bfloat16 carries nothing."""
    even, odd = bits_of(even), bits_of(odd)
    blend = [lane + lane % 2 * 2 * even.width for lane in range(2 * even.width)]
    high = (even >> 16).view(torch.int16).pick(blend, odd.view(torch.int16))
    low = even.view(torch.int16).pick(blend, (odd << 16).view(torch.int16))
    return high + (low.minus_or_zero((high ^ -1) & 1) >> 15)


def round_elements(source: Elements, target: Elements, scale: Lanes, grid: Grid) -> None:
    def rounded(x: Lanes, scale: Lanes, grid: Grid) -> Lanes:
        return round_to_grid(x / scale, grid) * scale

    if source.dtype != torch.bfloat16:
        target.store(rounded(source.floats(), scale, grid).to(target.dtype))
    elif source.width == 1:
        result = rounded(source.floats(), scale, grid)
        target.store(_to_bfloat(result, result).pick([0]))
    else:
        # As pairs in 32 bits, no element has to change lanes.
        pairs, half = source.load().view(torch.int32), source.width // 2
        grid = Grid(*(own.pick(range(half)) if isinstance(own, Lanes) else own for own in grid))
        even = rounded((pairs << 16).view(torch.float32), scale.pick(range(0, 2 * half, 2)), grid)
        odd = rounded((pairs & -0x10000).view(torch.float32), scale.pick(range(1, 2 * half, 2)), grid)
        target.store(_to_bfloat(even, odd))


@in_vectors(*WIDTHS)
def compute_run(
    source: Elements, target: Elements, scales: Elements | Lanes, constants: Elements, flags: Flags, codes: Any
) -> Lanes | None:
    """By arithmetic, with one scale or a scale for each element. `codes` points to a Coding."""
    scale, grid = scales.load(), unpack_grid(constants, flags)
    if source.dtype == target.dtype:
        round_elements(source, target, scale, grid)
        return None
    coding = Coding(*(codes[i] for i in range(len(Coding._fields))))
    if source.dtype == torch.uint8:
        values, marks = _decode(source.load().to(torch.int32), grid, coding)
        target.store(values * scale)
    else:
        found, marks = _encode(source.floats() / scale, grid, coding)
        target.store(found)
    return marks


@in_vectors(256, 16, 1)  # long enough for the first indices to be stored before they are read back
def _look_up_run(
    source: Elements, target: Elements, scales: Elements | Lanes, constants: Elements, flags: Flags, table: Elements
) -> Lanes | None:
    """By a table of each code's float32 bits, or of the byte for each rounded value's top 16 bits."""
    width = min(source.width, WIDTHS[0])  # of a part that fits the registers
    grid = unpack_grid(constants.split(width)[0], flags)
    sources, targets = source.split(width), target.split(width)
    factors: list[Any] = scales.split(width)
    if source.dtype == torch.uint8:
        entries = []
        for part, result, scale in zip(sources, targets, factors, strict=True):
            entries.append(table.take(part, torch.int32))
            result.store(entries[-1].view(torch.float32) * scale.load())
        return reduce(or_, (where(own != NO_CODE, own.like(0), own.like(-1)) for own in entries))
    indices = []
    for part, scale in zip(sources, factors, strict=True):
        x = part.floats() / scale.load()
        # Where ties go away from zero, the top bits settle the rounding too, and the table holds it.
        indices.append(part.spilled(bits_of(x if grid.is_tapered and grid.ties_away else round_to_grid(x, grid)) >> 16))
    for result, own in zip(targets, indices, strict=True):
        result.store(table.take(own, torch.uint8))
    return None


@inlined
def _convert_run(by_rule: bool | None, by_table: bool | None, by_search: bool | None, *arguments: Any) -> Any:
    """One of the three is True. Numba compiles no branch for those that are None."""
    if by_rule is not None:
        return compute_run(*arguments)
    if by_table is not None:
        return _look_up_run(*arguments)
    return search_run(*arguments) if by_search is not None else np.uint32(0)


@loop
def convert(
    start: int, stop: int, kind: Any, source: int, target: int, constants: int, codes: int, scale: float
) -> Any:
    """Elements start..stop between two addresses."""
    source_like, target_like, flags, way = kind
    sources, targets = advance(pointer(source, source_like), start), advance(pointer(target, target_like), start)
    format = pointer(constants, np.float32(0)), flags, pointer(codes, np.int32(0))
    return _convert_run(*way, stop - start, sources, targets, np.float32(scale), *format)


@loop
def convert_channels(
    start: int, stop: int, kind: Any, source: int, target: int, constants: int, codes: int, scale_address: int,
    channels: int, run: int,
) -> Any:  # fmt: skip
    """`convert`, where element i takes the scale at i // run % channels."""
    source_like, target_like, flags, way = kind
    format = pointer(constants, np.float32(0)), flags, pointer(codes, np.int32(0))
    scales, channel, offset, largest = pointer(scale_address, np.float32(0)), start // run % channels, start % run, 0
    while start < stop:
        sources, targets = advance(pointer(source, source_like), start), advance(pointer(target, target_like), start)
        if run == 1:
            count = min(channels - channel, stop - start)
            mark = _convert_run(*way, count, sources, targets, advance(scales, channel), *format)
            channel = 0
        else:
            count = min(run - offset, stop - start)
            mark = _convert_run(*way, count, sources, targets, scales[channel], *format)
            channel, offset = (channel + 1 if channel + 1 < channels else 0), 0
        start, largest = start + count, max(largest, mark)
    return largest
