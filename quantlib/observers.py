"""What calibration keeps of a tensor that it sees many times. The size does not depend on how many."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .histogram import Histogram

_IMAGE_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Distribution:
    values: Tensor  # the middles of the histogram's occupied bins
    counts: Tensor
    peak: float  # the exact largest magnitude
    channel_peaks: Tensor
    partial_peaks: Tensor  # the same from half of the samples, so that the other half can test what is fitted to them
    batch_peaks: tuple[float, ...]
    bounds: Tensor | None  # each channel's least and greatest value, if there are as few channels as an image has

    @classmethod
    def of(cls, x: Tensor) -> "Distribution":
        observer = Observer()
        observer.add(x.reshape(-1, x.shape[-1]), 0)
        return observer.distribution()

    @cached_property
    def is_signed(self) -> bool:
        return bool((self.values < 0).any())

    def mean(self, per_value: Tensor) -> Tensor:
        """Average, along the last axis, something computed from each of `values`."""
        return per_value.double() @ self.counts / self.counts.sum()


def _larger(peaks: Tensor, earlier: Tensor) -> Tensor:
    return torch.maximum(peaks, earlier) if peaks.shape == earlier.shape else peaks


class Observer:
    def __init__(self) -> None:
        self._histogram = Histogram()
        self._channel_peaks = self._partial_peaks = torch.zeros(0)
        self._batch_peaks: dict[int, float] = {}
        self._extremes = torch.zeros(0)  # (-least, greatest)

    def add(self, rows: Tensor, batch: int, is_one_sample: bool = False) -> float:
        """Take in (rows, channels), and return their peak, which is not finite unless every value is."""
        cut = len(rows) * (batch % 2 == 0) if is_one_sample and batch else (len(rows) + 1) // 2
        halves = [self._histogram.add(half) for half in (rows[:cut], rows[cut:]) if len(half)]
        if cut:
            self._partial_peaks = _larger(halves[0], self._partial_peaks)
        if rows.shape[1] <= _IMAGE_CHANNELS:
            least, greatest = torch.stack([torch.stack(column.aminmax()) for column in rows.T]).float().cpu().T
            self._extremes = _larger(torch.stack([-least, greatest]), self._extremes)
        peaks = _larger(halves[0], halves[-1])
        self._channel_peaks, peak = _larger(peaks, self._channel_peaks), float(peaks.max())
        self._batch_peaks[batch] = max(peak, self._batch_peaks.get(batch, 0.0))
        return peak

    def distribution(self) -> Distribution:
        values, counts = map(torch.from_numpy, self._histogram.occupied())
        peak = max(batch_peaks := tuple(self._batch_peaks.values()))
        partial_peaks = self._partial_peaks if len(self._partial_peaks) else self._channel_peaks
        bounds = self._extremes * torch.tensor([[-1], [1]]) if len(self._extremes) else None
        return Distribution(
            values.clamp(-peak, peak), counts.double(), peak, self._channel_peaks, partial_peaks, batch_peaks, bounds
        )


@dataclass(frozen=True, eq=False)
class Rows:
    """A sample of a layer's input rows."""

    values: Tensor  # (rows, taps, channels)
    shares: Tensor  # of all rows, that each stands for; they add up to about 1
    is_uniform: Tensor  # marks those that by themselves are a uniform sample


class RowSampler:
    """Priority sampling (Duffield, Lund and Thorup): favours the rows that matter, and still gives unbiased sums."""

    def __init__(self, capacity: int, seed: tuple[int, int]) -> None:
        self._capacity, self._random = capacity, np.random.default_rng(seed)
        self._rows: Tensor | None = None
        self._weights, self._priorities, self._held = np.zeros(0), np.zeros(0), 0
        self._threshold, self._seen, self._base_energy = 0.0, 0, 0.0

    def add(self, count: int, fetch: Callable[[Tensor], Tensor], energies: Tensor | None = None) -> None:
        """Offer `count` rows, of which `fetch` is asked only for those that get in."""
        weights = np.broadcast_to(1.0, count)
        if energies is not None:
            # A few tokens with huge activations can carry most of a layer's error.
            self._base_energy = self._base_energy or float(energies.mean())
            weights = 1 + energies.cpu().numpy() / (self._base_energy or 1)
        draws = self._random.random(count)
        priorities = np.divide(weights, np.subtract(1, draws, out=draws), out=draws)
        self._seen += count
        offered = np.flatnonzero(priorities > self._threshold)
        held = self._held
        pool = np.concatenate([self._priorities[:held], priorities[offered]])
        freed = np.zeros(0, np.int64)
        if (excess := len(pool) - self._capacity) > 0:
            dropped = np.argpartition(pool, excess - 1)[:excess]
            self._threshold = max(self._threshold, pool[dropped].max())
            freed, offered = np.sort(dropped[dropped < held]), np.delete(offered, dropped[dropped >= held] - held)
        if not len(offered):
            return
        rows, added = fetch(torch.from_numpy(offered)), len(offered) - len(freed)
        if self._rows is None:
            self._rows = rows.new_empty((self._capacity, *rows.shape[1:]))
            self._weights, self._priorities = np.empty((2, self._capacity))
        slots = np.concatenate([freed, held + np.arange(added)])
        self._rows.index_copy_(0, torch.from_numpy(slots).to(rows.device), rows.to(self._rows.dtype))
        self._held += added
        self._weights[slots], self._priorities[slots] = weights[offered], priorities[offered]

    def rows(self) -> Rows | None:
        if self._rows is None:
            return None
        weights, priorities = self._weights[: self._held], self._priorities[: self._held]
        shares = np.maximum(1, self._threshold / weights) / self._seen
        # No weight is below 1, so every row whose draw alone passes the threshold was kept.
        is_uniform = priorities / weights > self._threshold
        is_uniform |= not is_uniform.any()
        shares_and_marks = (torch.from_numpy(x).to(self._rows.device) for x in (shares.astype(np.float32), is_uniform))
        return Rows(self._rows[: len(shares)], *shares_and_marks)
