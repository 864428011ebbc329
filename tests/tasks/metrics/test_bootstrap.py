import tracemalloc

import numpy as np
import pytest
from scipy import stats

from quantlib_tasks.metrics.bootstrap import bootstrap, difference, mean


def resampled(values, resamples):
    return bootstrap(lambda counts: {"top1": mean(values, counts)}, len(values), resamples)["top1"]


def test_the_interval_is_a_paired_bootstrap():
    random = np.random.default_rng(1)
    reference = random.random(800) < 0.7
    own = reference & (random.random(800) < 0.95)
    found = difference(resampled(own, 4000), resampled(reference, 4000))
    expected = stats.bootstrap(
        (own, reference), lambda a, b: a.mean() - b.mean(), paired=True, method="percentile", rng=0
    )
    assert found["delta"] == pytest.approx(own.mean() - reference.mean())
    assert (found["delta_low"], found["delta_high"]) == pytest.approx(tuple(expected.confidence_interval), abs=0.002)


def test_memory_stays_flat():
    tracemalloc.start()
    resampled(np.ones(50_000), 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
