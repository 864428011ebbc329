"""The paired bootstrap. A resample is a row of counts, which says how often it draws each sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

# Each metric on the plain set, then on each resample.
Scores = dict[str, np.ndarray]
_COUNTS_AT_ONCE = 1 << 21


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


def column(outcomes: Sequence[Mapping[str, Any]], key: str) -> np.ndarray:
    return np.array([outcome[key] for outcome in outcomes])


def mean(values: Any, counts: np.ndarray) -> np.ndarray:
    """The mean of one value per sample, for each row of `counts`."""
    return counts @ np.asarray(values, np.float64) / counts.sum(1)


def difference(own: np.ndarray, other: np.ndarray) -> dict[str, float]:
    """With its 95% interval. Each array has a score on the plain set, then on each resample."""
    low, high = np.percentile((own - other)[1:], [2.5, 97.5])
    return {"value": own[0], "delta": own[0] - other[0], "delta_low": low, "delta_high": high}
