"""One pass over a tensor: count its values by their top 16 bits, and find each channel's largest magnitude."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from . import launch

BINS = 1 << 16  # sign, exponent and 7 mantissa bits, so a bin is at most 0.8% wide
_MAGNITUDE = 0x7FFFFFFF
_TABLES = 4  # used in turn, or each of a ReLU's zeros would wait for the count before it
_TABLE_WIDTH = BINS + 272  # so that one bin's counts fall in different sets of the cache
_TILE = 1 << 14  # values that stay in the cache from finding their peaks to counting them
_TABLE_CAPACITY = 1 << 31


@njit(cache=True)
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
            counts[table, values[np.uint64(turn * _TABLES + table)] >> np.uint32(16)] += 1
    for value in values[len(values) // _TABLES * _TABLES :]:
        counts[0, value >> np.uint32(16)] += 1


@njit(cache=True)
def _count(rows: Any, counts: Any, peaks: Any) -> None:
    height = _TILE // len(peaks) + 1
    for start in range(0, len(rows), height):
        _count_tile(rows[start : start + height], counts, peaks)


@njit(cache=True, parallel=True)
def _count_in_parallel(rows: Any, counts: Any, peaks: Any) -> None:
    share = len(rows) // len(peaks) + 1
    for part in prange(len(peaks)):
        start, own = np.int64(part) * share, np.zeros_like(peaks[part])
        _count(rows[start : start + share], counts[part], own)
        peaks[part] = own


class Histogram:
    def __init__(self) -> None:
        self._tables: dict[int, np.ndarray] = {}  # by the number of threads that share the work
        self._in_tables = 0
        self._totals = torch.zeros((), dtype=torch.int64, device="cpu")

    def add(self, rows: Tensor) -> Tensor:
        """Count (rows, channels), and return the channels' peaks."""
        rows = rows.detach().float().contiguous()
        if not rows.is_cpu:
            return self._add_with_torch(rows)
        bits, threads = rows.numpy().view(np.uint32), launch.thread_count(rows.numel())
        if self._in_tables + bits.size > _TABLE_CAPACITY:
            self._empty_tables()
        self._in_tables += bits.size
        if threads not in self._tables:
            self._tables[threads] = np.zeros((threads, _TABLES, _TABLE_WIDTH), np.uint32)
        counts, peaks = self._tables[threads], np.zeros((threads, rows.shape[1]), np.uint32)
        if threads == 1:
            _count(bits, counts[0], peaks[0])
        else:
            _count_in_parallel(bits, counts, peaks)
        return torch.from_numpy(peaks.max(0).view(np.float32))

    def _add_with_torch(self, rows: Tensor) -> Tensor:
        bins = (rows.view(torch.int32) >> 16) & (BINS - 1)
        self._totals = self._totals.to(rows.device) + torch.bincount(bins.flatten(), minlength=BINS)
        return rows.abs().amax(0).cpu()

    def _empty_tables(self) -> None:
        self._totals = self._totals.cpu()
        for table in self._tables.values():
            self._totals = self._totals + torch.from_numpy(table.sum((0, 1), np.int64)[:BINS])
        self._tables, self._in_tables = {}, 0

    def occupied(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each bin that has values, and their number. The bins at zero stand for exactly 0."""
        self._empty_tables()
        counts = np.zeros(BINS, np.int64) + self._totals.numpy()
        bins = np.flatnonzero(counts).astype(np.uint32)
        middles = np.where(bins & 0x7FFF, (bins << 16) | 0x8000, 0).astype(np.uint32)
        return middles.view(np.float32), counts[bins]
