"""Paired 95% intervals, by the bootstrap. A resample is a row of counts, which says how often it draws each sample."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# Each metric on the plain set, then on each resample.
Scores = dict[str, np.ndarray]
_COUNTS_AT_ONCE = 1 << 21
_DEVIATIONS, _DEVIATIONS_PER_SKEW = 3, 12  # which cover the mean of a log-normal from 8 samples up


class Difference(NamedTuple):
    value: float
    delta: float
    delta_low: float
    delta_high: float
    standard_error: float


def count_blocks(samples: int, resamples: int) -> Iterator[np.ndarray]:
    """The plain set, then each resample, in blocks of rows whose size does not grow with the data's.

    They depend on nothing else, so that all results on one set pair up. Stored results rely on these very draws.
    """
    random = np.random.default_rng(0)
    rows, step = 1 + resamples, max(_COUNTS_AT_ONCE // samples, 1)
    for start in range(0, rows, step):
        block = np.ones((min(step, rows - start), samples), np.int32)
        for row in block[1:] if start == 0 else block:
            row[:] = np.bincount(random.integers(samples, size=samples), minlength=samples)
        yield block


def bootstrap(score: Callable[[np.ndarray], Scores], samples: int, resamples: int) -> Scores:
    """`score` gives each metric for each row of a block of counts."""
    blocks = [score(counts) for counts in count_blocks(samples, resamples)]
    return {metric: np.concatenate([block[metric] for block in blocks]) for metric in blocks[0]}


def mean(values: Any, counts: np.ndarray) -> np.ndarray:
    """The mean of one value per sample, for each row of `counts`."""
    return counts @ np.asarray(values, np.float64) / counts.sum(1)


def pooled(repeats: Sequence[np.ndarray]) -> np.ndarray:
    """One score from several calibrations: their mean, with each resample taken from each of them in turn."""
    scores = np.stack(repeats)
    positions = np.arange(1, scores.shape[1])
    return np.concatenate([[scores[:, 0].mean()], scores[positions % len(scores), positions]])


def difference(own: np.ndarray, other: np.ndarray, samples: int, flip: float = 0.0) -> Difference:
    """`own` minus `other`. Each has a score on the plain set, then on each resample.

    Resampling cannot show what no sample has shown, so each end also weighs in one more sample that lies far on its
    side. `flip` is its difference where a sample is either right or wrong: that gives Clopper and Pearson's bound.
    """
    delta, resampled = float(own[0] - other[0]), (own - other)[1:]
    if own is other:
        return Difference(float(own[0]), 0.0, 0.0, 0.0, 0.0)
    standard_error = float(resampled.std()) if np.ptp(resampled) else 0.0
    if flip:
        unseen = -flip, flip
    elif standard_error:
        unseen = _far_ends(delta, resampled, samples)
    else:  # with no spread to go by, a sample might move by a whole score
        size = max(abs(own[0]), abs(other[0]))
        unseen = delta - size, delta + size
    weights = np.random.default_rng(1).beta(1, samples, len(resampled))
    lower, upper = (resampled + weights * (end - resampled) for end in unseen)
    low, high = min(np.percentile(lower, 2.5), delta), max(np.percentile(upper, 97.5), delta)
    return Difference(float(own[0]), delta, float(low), float(high), standard_error)


def _far_ends(delta: float, resampled: np.ndarray, samples: int) -> tuple[float, float]:
    """A few of one sample's standard deviations away, and more on the side of a long tail."""
    deviation = resampled.std() * math.sqrt(samples)
    skewness = np.mean(((resampled - resampled.mean()) / resampled.std()) ** 3)
    below, above = (_DEVIATIONS + _DEVIATIONS_PER_SKEW * max(side * skewness, 0) for side in (-1, 1))
    return delta - below * deviation, delta + above * deviation


def samples_needed(samples: int, half_width: float, standard_error: float, wanted: float) -> int:
    """About how many would narrow one side of an interval to `wanted`, to two digits."""
    # The noise shrinks with the root of the count, and the unseen sample's share with the count itself.
    noise = min(1.96 * standard_error, half_width)
    growth = (noise + math.sqrt(noise**2 + 4 * wanted * (half_width - noise))) / (2 * wanted)
    return max(int(float(f"{samples * growth**2:.2g}")), samples + 1)
