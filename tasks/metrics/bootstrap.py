"""The paired bootstrap's interval, for stored results and for the tables made from them."""

from typing import Any

import numpy as np

Scores = dict[str, np.ndarray]


def bootstrap_counts(samples: int, resamples: int) -> np.ndarray:
    """The plain set, then each resample. They depend on nothing else, so that all results on one set pair up."""
    random = np.random.default_rng(0)
    counts = np.ones((1 + resamples, samples), np.int32)
    for row in counts[1:]:
        row[:] = np.bincount(random.integers(samples, size=samples), minlength=samples)
    return counts


def mean(values: Any, counts: np.ndarray) -> np.ndarray:
    """The mean of one value per sample, for each row of `counts`."""
    return counts @ np.asarray(values, np.float64) / counts.sum(1)


def difference(own: np.ndarray, other: np.ndarray) -> dict[str, float]:
    """With its 95% interval. Each array has a score on the plain set, then on each resample."""
    low, high = np.percentile((own - other)[1:], [2.5, 97.5])
    return {"value": own[0], "delta": own[0] - other[0], "delta_low": low, "delta_high": high}
