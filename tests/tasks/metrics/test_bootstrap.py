import numpy as np
import pytest
from scipy import stats

from quantlib_tasks.engine import evaluation
from quantlib_tasks.metrics.bootstrap import bootstrap_counts, mean


def test_the_interval_is_a_paired_bootstrap():
    random = np.random.default_rng(1)
    reference = random.random(800) < 0.7
    own = reference & (random.random(800) < 0.95)
    counts = bootstrap_counts(800, 4000)
    found = evaluation.summarise({"top1": mean(own, counts)}, {"top1": mean(reference, counts)})["top1"]
    expected = stats.bootstrap(
        (own, reference), lambda a, b: a.mean() - b.mean(), paired=True, method="percentile", rng=0
    )
    assert found["delta"] == pytest.approx(own.mean() - reference.mean())
    assert (found["delta_low"], found["delta_high"]) == pytest.approx(tuple(expected.confidence_interval), abs=0.002)
