import tracemalloc

import numpy as np
import pytest
from scipy import stats

from quantlib.evaluation.intervals import bootstrap, count_blocks, difference, mean, pooled


def resampled(values, resamples=1000):
    return bootstrap(lambda counts: {"score": mean(values, counts)}, len(values), resamples)["score"]


def test_on_many_samples_the_interval_is_scipys_paired_bootstrap():
    random = np.random.default_rng(1)
    reference = random.random(3000) < 0.7
    own = reference & (random.random(3000) < 0.95)
    found = difference(resampled(own, 2000), resampled(reference, 2000), 3000, flip=1)
    expected = stats.bootstrap([own * 1.0 - reference], np.mean, n_resamples=2000, method="percentile", random_state=0)
    assert found.delta == pytest.approx(own.mean() - reference.mean())
    assert (found.delta_low, found.delta_high) == pytest.approx(tuple(expected.confidence_interval), abs=0.002)


@pytest.mark.parametrize("samples", [8, 200])
def test_with_no_flip_the_interval_is_clopper_and_pearsons(samples):
    found = difference(np.ones(20_001), np.ones(20_001), samples, flip=1)
    exact = stats.binomtest(0, samples).proportion_ci().high
    assert (found.delta_low, found.delta_high) == pytest.approx((-exact, exact), rel=0.03)


def flips(worse, better):
    return (
        lambda random, size: random.choice([-1, 1, 0], size, p=[worse, better, 1 - worse - better]),
        better - worse,
        1,
    )


# Each sample's difference: (how to draw it, its true mean, the size of a flip)
DIFFERENCES = {
    "rare flips": flips(0.02, 0),
    "flips both ways": flips(0.15, 0.1),
    "collapse": flips(0.6, 0.02),
    "normal": (lambda random, size: random.normal(size=size), 0, 0),
    "squared normal": (lambda random, size: random.chisquare(1, size), 1, 0),
    "log-normal": (lambda random, size: random.lognormal(size=size), np.exp(0.5), 0),
}


@pytest.mark.parametrize("samples", [8, 16, 50, 300])
@pytest.mark.parametrize("kind", DIFFERENCES)
def test_intervals_cover_the_truth(kind, samples):
    draw, truth, flip = DIFFERENCES[kind]
    scores = draw(np.random.default_rng(2), (1000, samples)) @ next(count_blocks(samples, 1000)).T.astype(float)
    found = [difference(own / samples, np.zeros(1001), samples, flip) for own in scores]
    assert np.mean([own.delta_low <= truth <= own.delta_high for own in found]) >= 0.93


def test_the_spread_between_calibrations_widens_the_interval():
    one, zero = resampled(np.random.default_rng(0).normal(size=400)), np.zeros(1001)
    alone, together = (difference(own, zero, 400) for own in (one, pooled([one - 1, one, one + 1])))
    assert together.delta == pytest.approx(alone.delta)
    assert together.delta_low < alone.delta - 1 and together.delta_high > alone.delta + 1


def test_memory_stays_flat():
    tracemalloc.start()
    resampled(np.ones(50_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
