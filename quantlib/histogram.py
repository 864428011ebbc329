"""One pass over a tensor: count its values by their top 16 bits, and find each channel's largest magnitude."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from . import launch

BINS = 1 << 16  # sign, exponent and 7 mantissa bits, so a bin is at most 0.8% wide
_MAGNITUDE = 0x7FFFFFFF


@njit(cache=True)
def _count(rows: Any, counts: Any, peaks: Any) -> None:
    for row in rows:
        for channel in range(len(row)):
            # As integers, magnitudes keep their order, and NaN is above them all.
            peaks[channel] = max(peaks[channel], np.uint32(row[channel] & _MAGNITUDE))
    values = rows.ravel()
    # Two tables in turn, or each of a ReLU's zeros would wait for the count before it.
    even, odd = counts[0], counts[1]
    for pair in range(len(values) // 2):
        even[values[2 * pair] >> np.uint32(16)] += 1
        odd[values[2 * pair + 1] >> np.uint32(16)] += 1
    if len(values) % 2:
        even[values[-1] >> np.uint32(16)] += 1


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
        self._on_device: Tensor | int = 0

    def add(self, rows: Tensor) -> Tensor:
        """Count (rows, channels), and return the channels' peaks."""
        rows = rows.detach().float().contiguous()
        if not rows.is_cpu:
            return self._add_with_torch(rows)
        bits, threads = rows.numpy().view(np.uint32), launch.thread_count(rows.numel())
        if threads not in self._tables:
            self._tables[threads] = np.zeros((threads, 2, BINS), np.int64)
        counts, peaks = self._tables[threads], np.zeros((threads, rows.shape[1]), np.uint32)
        if threads == 1:
            _count(bits, counts[0], peaks[0])
        else:
            _count_in_parallel(bits, counts, peaks)
        return torch.from_numpy(peaks.max(0).view(np.float32))

    def _add_with_torch(self, rows: Tensor) -> Tensor:
        bins = (rows.view(torch.int32) >> 16) & (BINS - 1)
        self._on_device = self._on_device + torch.bincount(bins.flatten(), minlength=BINS)
        return rows.abs().amax(0).cpu()

    def occupied(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each bin that has values, and their number. The bins at zero stand for exactly 0."""
        counts = np.zeros(BINS, np.int64) + torch.as_tensor(self._on_device).cpu().numpy()
        for table in self._tables.values():
            counts += table.sum((0, 1))
        bins = np.flatnonzero(counts).astype(np.uint32)
        middles = np.where(bins & 0x7FFF, (bins << 16) | 0x8000, 0).astype(np.uint32)
        return middles.view(np.float32), counts[bins]
