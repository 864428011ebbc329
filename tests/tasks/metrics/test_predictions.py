import numpy as np
import pytest

from quantlib.evaluation.intervals import count_blocks
from quantlib_tasks.metrics.predictions import METRICS

from ..runner_support import (
    ORACLES,
)


@pytest.mark.parametrize("name", METRICS)
def test_metrics_equal_scikit_learns_and_scipys_on_every_resample(name):
    labels, predictions = np.random.default_rng(0).integers(6 if name in ("pearson", "spearman") else 2, size=(2, 60))
    counts = next(count_blocks(60, 10))
    expected = [ORACLES[name](labels.repeat(row), predictions.repeat(row)) for row in counts]
    assert METRICS[name](labels, predictions, counts) == pytest.approx(expected)
