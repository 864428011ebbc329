"""A sample, of fixed size, of the rows that meet a layer's weight matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..codecs.cpu.compiling import jit, threads_for


@jit()
def _copy(pixels: Any, index: Any, target: Any, slots: Any) -> None:
    for row, slot in enumerate(slots):
        for tap, pixel in enumerate(index[row]):
            source, own = pixels[max(pixel, 0)], target[slot, tap]
            for channel in range(len(own)):
                own[channel] = source[channel] if pixel >= 0 else 0


@jit(parallel=True)
def _copy_in_parallel(pixels: Any, index: Any, target: Any, slots: Any) -> None:
    for row in prange(len(slots)):
        _copy(pixels, index[row : row + 1], target, slots[row : row + 1])


class Patches(NamedTuple):
    """The rows of one call. A convolution's overlap, so only those that are wanted get built."""

    pixels: Tensor  # contiguous (positions, channels)
    total: int
    locate: Callable[[np.ndarray], np.ndarray]  # some rows' (rows, taps) positions, which are negative at padding

    @classmethod
    def of_rows(cls, rows: Tensor) -> "Patches":
        return cls(rows.contiguous(), len(rows), lambda chosen: chosen[:, None])

    def take(self, chosen: np.ndarray) -> Tensor:
        """As (rows, taps, channels)."""
        index = self.locate(chosen)
        inside, outside = (
            torch.from_numpy(own).to(self.pixels.device) for own in (index.clip(0).ravel(), np.flatnonzero(index < 0))
        )
        return self.pixels.index_select(0, inside).index_fill_(0, outside, 0).unflatten(0, index.shape)

    def put(self, chosen: np.ndarray, target: Tensor, slots: np.ndarray) -> None:
        """target[slots] = take(chosen). Numba does in one pass what takes torch two."""
        if target.is_cpu and target.dtype == self.pixels.dtype == torch.float32:
            index, channels = self.locate(chosen), self.pixels.shape[1]
            assert target.shape[1:] == (index.shape[1], channels)  # Numba checks no bounds
            with threads_for(index.size * channels) as threads:
                copy = _copy if threads == 1 else _copy_in_parallel
                copy(self.pixels.numpy(force=True), index, target.numpy(), slots)
        else:
            target[torch.from_numpy(slots)] = self.take(chosen).to(target.dtype)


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
        self._threshold, self._seen, self._base_energy = 1.0, 0, 0.0  # no priority is below 1

    def add(self, patches: Patches, energies: Tensor | None = None) -> None:
        weights: Any = 1.0
        if energies is not None:
            # A few tokens with huge activations can carry most of a layer's error.
            self._base_energy = self._base_energy or float(energies.mean())
            weights = 1 + energies.numpy() / (self._base_energy or 1)
        self._seen += patches.total
        draws, held = self._random.random(patches.total), self._held
        # A row's priority is weight / (1 - draw). Few pass the threshold, so only theirs is worked out.
        offered = np.flatnonzero(draws > 1 - weights / self._threshold)
        weights = np.ones(len(offered)) if energies is None else weights[offered]
        pool = np.concatenate([self._priorities[:held], weights / (1 - draws[offered])])
        is_kept = np.ones(len(pool), bool)
        if (excess := len(pool) - self._capacity) > 0:
            dropped = np.argpartition(pool, excess - 1)[:excess]
            self._threshold, is_kept[dropped] = max(self._threshold, pool[dropped[-1]]), False
        if not len(admitted := np.flatnonzero(is_kept[held:])):
            return
        if self._rows is None:
            self._rows = patches.pixels.new_empty((self._capacity, *patches.take(offered[:1]).shape[1:]))
            self._weights, self._priorities = np.empty((2, self._capacity))
        self._held = min(len(pool), self._capacity)
        slots = np.concatenate([np.flatnonzero(~is_kept[:held]), np.arange(held, self._held)])
        patches.put(offered[admitted], self._rows, slots)
        self._weights[slots], self._priorities[slots] = weights[admitted], pool[held + admitted]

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
