"""What calibration keeps of a tensor that it sees many times. The size does not depend on how many."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .histogram import Histogram

_IMAGE_CHANNELS = 4
_CHANNELS_AT_A_CEILING = 3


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

    @property
    def has_ceiling(self) -> bool:
        """As behind ReLU6: several channels stop at the very same peak, and so will later inputs."""
        return int((self.channel_peaks == self.channel_peaks.max()).sum()) >= _CHANNELS_AT_A_CEILING

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest value, or 0: exact on the side of the peak, and within a bin on the other."""
        low, high = min(float(self.values.min()), 0.0), max(float(self.values.max()), 0.0)
        return (-self.peak, high) if -low > high else (low, self.peak)

    def mean(self, per_value: Tensor) -> Tensor:
        """Average, along the last axis, something computed from each of `values`."""
        return per_value.double() @ self.counts / self.counts.sum()


def _larger(peaks: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    return np.maximum(peaks, earlier) if peaks.shape == earlier.shape else peaks


class Observer:
    """In NumPy, whose calls on such short arrays cost a fraction of torch's."""

    def __init__(self) -> None:
        self._histogram = Histogram()
        self._peaks = np.zeros(0)  # of each channel, in each half of the samples
        self._has_first_half = False
        self._batch_peaks: dict[int, float] = {}
        self._extremes = np.zeros(0)  # (-least, greatest)

    def add(self, rows: Tensor, batch: int, is_one_sample: bool = False) -> float:
        """Take in (rows, channels), and return their peak, which is not finite unless every value is."""
        cut = len(rows) * (batch % 2 == 0) if is_one_sample and batch else (len(rows) + 1) // 2
        peaks = self._histogram.add(rows, cut)
        if rows.shape[1] <= _IMAGE_CHANNELS:
            least, greatest = torch.stack([torch.stack(column.aminmax()) for column in rows.T]).float().cpu().T
            self._extremes = _larger(torch.stack([-least, greatest]).numpy(force=True), self._extremes)
        self._peaks, peak = _larger(peaks, self._peaks), float(peaks.max())
        self._has_first_half |= cut > 0
        self._batch_peaks[batch] = max(peak, self._batch_peaks.get(batch, 0.0))
        return peak

    def distribution(self) -> Distribution:
        values, counts = map(torch.from_numpy, self._histogram.occupied())
        peak = max(batch_peaks := tuple(self._batch_peaks.values()))
        channel_peaks = torch.from_numpy(self._peaks.max(0))
        partial_peaks = torch.from_numpy(self._peaks[0]) if self._has_first_half else channel_peaks
        bounds = torch.from_numpy(self._extremes) * torch.tensor([[-1], [1]]) if len(self._extremes) else None
        return Distribution(
            values.clamp(-peak, peak), counts.double(), peak, channel_peaks, partial_peaks, batch_peaks, bounds
        )
