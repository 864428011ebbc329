"""The CPU's loop for a table of values. A float's top 16 bits say where in the table to start a short search."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...formats import Format
from ..constants import TOP_HALVES, lasting_tensor
from ..rule import Flags, bits_of, where
from ..tables import table_of
from .intrinsics import in_vectors
from .lanes import Elements, Lanes

# Where each part of a search table begins, in 32-bit words. The limits come first, and may be read past their end.
_RESULTS, _STARTS = 512, 768
_HALVINGS = (1, 3, 8)  # each is a loop to compile
_SHORT = 16  # comparing with this many limits is quicker than looking any up
_CPU = torch.device("cpu")


@cache
def search_table(format: Format, for_codes: bool) -> tuple[Tensor, Flags]:
    """The table, and a flag for each halving that the search needs. A short table has None instead."""
    values, codes, limits = (part.numpy() for part in table_of(format, torch.float32, _CPU))
    lasts = (TOP_HALVES.view(np.uint32) | 0xFFFF).view(np.float32)
    lasts = np.where(np.isnan(lasts), TOP_HALVES, lasts)
    starts, ends = np.sort(np.searchsorted(limits, [TOP_HALVES, lasts]), 0)
    words = np.full(_STARTS, np.inf, np.float32).view(np.int32)
    words[: len(limits)] = limits.view(np.int32)
    words[_RESULTS:][: len(values)] = codes if for_codes else values.view(np.int32)
    table = np.concatenate([words, starts.astype(np.uint8).view(np.int32)])
    halvings = next(own for own in _HALVINGS if max(ends - starts) < 2**own)
    return lasting_tensor(table, _CPU), (None,) if len(values) <= _SHORT else (True,) * halvings


def _searched(scaled: list[Lanes], halvings: int, table: Elements, source: Elements) -> list[Lanes]:
    """Each step is taken for all parts before the next, so that its indices are stored before they are read back."""

    def take(indices: list[Lanes], dtype: torch.dtype) -> list[Lanes]:
        return [table.take(own, dtype) for own in [*map(source.spilled, indices)]]

    places = [own.to(torch.int32) for own in take([(bits_of(x) >> 16) + 4 * _STARTS for x in scaled], torch.uint8)]
    for step in (1 << level for level in reversed(range(halvings))):
        limits = take([own + (step - 1) for own in places], torch.float32)
        places = [where(x > limit, own + step, own) for x, limit, own in zip(scaled, limits, places, strict=True)]
    return take([own + _RESULTS for own in places], torch.int32)


def _scanned(x: Lanes, table: Elements) -> Lanes:
    result = table[_RESULTS]
    for place in range(1, _SHORT):
        result = where(x > table[place - 1].view(torch.float32), table[_RESULTS + place], result)
    return result


@in_vectors(32, 1)
def search_run(
    source: Elements, target: Elements, scales: Elements | Lanes, _: Any, halvings: Flags, table: Elements
) -> Lanes | None:
    width = min(source.width, 8)
    factors, table = [scale.load() for scale in scales.split(width)], table.split(width)[0]
    scaled = [part.floats() / scale for part, scale in zip(source.split(width), factors, strict=True)]
    results = _searched(scaled, len(halvings), table, source) if all(halvings) else [_scanned(x, table) for x in scaled]
    marks = results[0].like(0)
    for part, result, x, scale in zip(target.split(width), results, scaled, factors, strict=True):
        if target.dtype == torch.uint8:
            part.store(result.to(torch.uint8))
            marks = marks.maximum(bits_of(abs(x)))
        else:
            part.store(where(x != x, x, result.view(torch.float32) * scale))
    return marks
