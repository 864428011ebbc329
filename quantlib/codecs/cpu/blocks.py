"""The CPU's loops for block formats, which find each block's scale and round it while it is in the cache.

With `kept`, the address of 32 bits for each block, the work takes two calls: one with a `target` of 0, which stores
each block's rank there and returns the largest, and one that rounds.
"""

from typing import Any

import numpy as np
import torch

from ..rule import SCALE_FLAGS, Flags, bits_of, block_scale, unpack_grid
from .elements import WIDTHS, compute_run, round_elements
from .intrinsics import advance, in_vectors, loop, pointer, stack_floats
from .lanes import Elements, Lanes

_TILE = 2048  # elements whose scales are found together
# A magnitude's rank is an unsigned integer that sorts as it does, except that Inf and NaN wrap round to below 0's.
_ZERO_RANK = 1 << 24


def magnitude_of(rank: int) -> np.float32:
    return np.int32(max(rank - _ZERO_RANK, 0) >> 1).view(np.float32)


def _ranks(source: Elements) -> Lanes:
    return (bits_of(source.floats()) << 1) + _ZERO_RANK


_largest_rank = in_vectors(*WIDTHS)(_ranks)


@in_vectors(8, 1)
def _rank_blocks(source: Elements, ranks: Elements, lanes: Flags) -> Lanes:
    found, half = _ranks(source.spread(len(lanes))), len(lanes)
    while half := half // 2:
        lower = [lane for lane in range(found.width) if lane // half % 2 == 0]
        found = found.pick(lower).maximum(found.pick(lane + half for lane in lower))
    ranks.store(found)
    return found


@in_vectors(*WIDTHS)
def _raise_ranks(source: Elements, ranks: Elements) -> Lanes:
    ranks.store(raised := _ranks(source).maximum(bits_of(ranks.load())))
    return raised


@in_vectors(8, 1)
def _find_scales(ranks: Elements, scales: Elements, constants: Elements, flags: Flags, scaling: Any) -> None:
    peaks = ((bits_of(ranks.load()).maximum(_ZERO_RANK) - _ZERO_RANK) >> 1).view(torch.float32)
    scale_constants, tensor_scale, has_scale_format = scaling
    scale_grid = unpack_grid(scale_constants, SCALE_FLAGS)
    scales.store(block_scale(peaks, unpack_grid(constants, flags), scale_grid, has_scale_format and tensor_scale))


@in_vectors(2, 1)
def _round_blocks(
    source: Elements, target: Elements, scales: Elements, constants: Elements, flags: Flags, lanes: Flags
) -> None:
    source, target, constants = (own.spread(len(lanes)) for own in (source, target, constants))
    scale = scales.load().pick(lane // len(lanes) for lane in range(source.width))
    round_elements(source, target, scale, unpack_grid(constants, flags))


@in_vectors(1)
def _fill(target: Elements, value: Lanes, lanes: Flags) -> None:
    target.spread(len(lanes)).store(value.pick([0] * len(lanes)))


@loop
def adjacent(
    start: int, stop: int, kind: Any, source: int, target: int, kept: int, constants: int, scale_constants: int,
    tensor_scale: float, length: int,
) -> int:  # fmt: skip
    """Blocks start..stop of len(lanes) elements, in rows of `length` whose last block may be short."""
    like, flags, has_scale_format, lanes = kind
    scaling = pointer(scale_constants, np.float32(0)), np.float32(tensor_scale), has_scale_format
    numbers, scratch, scales = pointer(constants, np.float32(0)), stack_floats(_TILE), stack_floats(_TILE)
    block, largest = len(lanes), 0
    per_row, is_ragged = -(-length // block), length % block > 0
    for first in range(start, stop, _TILE // block):
        count, first_column = min(_TILE // block, stop - first), first % per_row * block
        origin = first // per_row * length + first_column
        sources, targets = advance(pointer(source, like), origin), advance(pointer(target, like), origin)
        ranks = advance(pointer(kept, np.float32(0)), first) if kept else scratch
        if not (kept and target) and is_ragged:
            at, column = 0, first_column
            for i in range(count):
                size = min(block, length - column)
                rank = _largest_rank(size, advance(sources, at))
                ranks[i], largest = np.uint32(rank).view(np.float32), max(largest, rank)
                at, column = at + size, column + size if column + size < length else 0
        elif not (kept and target):
            largest = max(largest, _rank_blocks(count, sources, ranks, lanes))
        if not target:
            continue
        _find_scales(count, ranks, scales, numbers, flags, scaling)
        if is_ragged:
            at, column = 0, first_column
            for i in range(count):
                size = min(block, length - column)
                _fill(1, advance(scratch, at), scales[i], lanes)
                at, column = at + size, column + size if column + size < length else 0
            compute_run(at, sources, targets, scratch, numbers, flags, None)
        else:
            _round_blocks(count, sources, targets, scales, numbers, flags, lanes)
    return largest


@loop
def strided(
    start: int, stop: int, kind: Any, source: int, target: int, kept: int, constants: int, scale_constants: int,
    tensor_scale: float, length: int, stride: int,
) -> int:  # fmt: skip
    """For an axis whose neighbours are `stride` apart: slabs start..stop, of `stride` blocks side by side."""
    like, flags, has_scale_format, lanes = kind
    scaling = pointer(scale_constants, np.float32(0)), np.float32(tensor_scale), has_scale_format
    numbers, scratch, scales = pointer(constants, np.float32(0)), stack_floats(_TILE), stack_floats(_TILE)
    sources, targets, block, largest = pointer(source, like), pointer(target, like), len(lanes), 0
    per_row = -(-length // block)
    for slab in range(start, stop):
        column = slab % per_row * block
        origin, size = (slab // per_row * length + column) * stride, min(block, length - column)
        for first in range(0, stride, _TILE):
            count, rows = min(_TILE, stride - first), range(origin + first, origin + first + size * stride, stride)
            ranks = advance(pointer(kept, np.float32(0)), slab * stride + first) if kept else scratch
            if not (kept and target):
                for i in range(count):
                    ranks[i] = 0
                for at in rows:
                    largest = max(largest, _raise_ranks(count, advance(sources, at), ranks))
            if target:
                _find_scales(count, ranks, scales, numbers, flags, scaling)
                for at in rows:
                    compute_run(count, advance(sources, at), advance(targets, at), scales, numbers, flags, None)
    return largest
