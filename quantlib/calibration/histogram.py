"""One pass over a tensor: count its values by their top 16 bits, and find each channel's largest magnitude."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..codecs.cpu.compiling import jit, threads_for

BINS = 1 << 16  # sign, exponent and 7 mantissa bits, so a bin is at most 0.8% wide
_MAGNITUDE = 0x7FFFFFFF
_TABLES = 4  # used in turn, or each of a ReLU's zeros would wait for the count before it
_TABLE_WIDTH = BINS + 272  # so that one bin's counts fall in different sets of the cache
_TILE = 1 << 14  # values that stay in the cache from finding their peaks to counting them
_TABLE_CAPACITY = 1 << 31


@jit()
def _count_tile(rows: Any, counts: Any, peaks: Any) -> None:
    values, width = rows.ravel(), np.uint64(len(peaks))
    # Unsigned indices spare each access a test for a negative one.
    for row in range(len(rows)):
        for channel in range(width):
            # As integers, magnitudes keep their order, and NaN is above them all.
            magnitude = np.uint32(values[np.uint64(row) * width + np.uint64(channel)] & _MAGNITUDE)
            peaks[channel] = max(peaks[channel], magnitude)
    for turn in range(len(values) // _TABLES):
        for table in range(_TABLES):
            value = values[np.uint64(turn * _TABLES + table)]
            counts[np.uint64(table * _TABLE_WIDTH) + np.uint64(value >> np.uint32(16))] += 1
    for value in values[len(values) // _TABLES * _TABLES :]:
        counts[value >> np.uint32(16)] += 1


@jit()
def _count(rows: Any, cut: int, counts: Any) -> Any:
    peaks, height = np.zeros((2, rows.shape[1]), np.uint32), _TILE // rows.shape[1] + 1
    for side, own in enumerate((rows[:cut], rows[cut:])):
        for start in range(0, len(own), height):
            _count_tile(own[start : start + height], counts, peaks[side])
    return peaks


@jit(parallel=True)
def _count_in_parallel(rows: Any, cut: int, counts: Any) -> Any:
    share, peaks = len(rows) // len(counts) + 1, np.empty((len(counts), 2, rows.shape[1]), np.uint32)
    for part in prange(len(counts)):
        start = np.int64(part) * share
        peaks[part] = _count(rows[start : start + share], max(cut - start, 0), counts[part])
    return peaks


class Histogram:
    def __init__(self) -> None:
        self._tables: dict[int, np.ndarray] = {}  # by the number of threads that share the work
        self._in_tables = 0
        self._totals = torch.zeros((), dtype=torch.int64, device="cpu")

    def add(self, rows: Tensor, cut: int = 0) -> np.ndarray:
        """Count (rows, channels), and return the channels' peaks before row `cut` and from there on."""
        rows = rows.detach().float().contiguous()
        if not rows.is_cpu:
            return self._add_with_torch(rows, cut)
        bits = rows.numpy().view(np.uint32)
        if self._in_tables + bits.size > _TABLE_CAPACITY:
            self._empty_tables()
        self._in_tables += bits.size
        with threads_for(bits.size) as threads:
            if threads not in self._tables:
                self._tables[threads] = np.zeros((threads, _TABLES * _TABLE_WIDTH), np.uint32)
            counts = self._tables[threads]
            peaks = _count(bits, cut, counts[0]) if threads == 1 else _count_in_parallel(bits, cut, counts).max(0)
        return peaks.view(np.float32)

    def _add_with_torch(self, rows: Tensor, cut: int) -> np.ndarray:
        bins = (rows.view(torch.int32) >> 16) & (BINS - 1)
        self._totals = self._totals.to(rows.device) + torch.bincount(bins.flatten(), minlength=BINS)
        peaks = [side.amax(0) if len(side) else side.sum(0) for side in rows.abs().tensor_split([cut])]
        return torch.stack(peaks).numpy(force=True)

    def _empty_tables(self) -> None:
        self._totals = self._totals.cpu()
        for table in self._tables.values():
            self._totals = self._totals + torch.from_numpy(table.reshape(-1, _TABLE_WIDTH).sum(0, np.int64)[:BINS])
        self._tables, self._in_tables = {}, 0

    def occupied(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each bin that has values, and their number. The bins at zero stand for exactly 0."""
        self._empty_tables()
        counts = np.zeros(BINS, np.int64) + self._totals.numpy()
        bins = np.flatnonzero(counts).astype(np.uint32)
        middles = np.where(bins & 0x7FFF, (bins << 16) | 0x8000, 0).astype(np.uint32)
        return middles.view(np.float32), counts[bins]
