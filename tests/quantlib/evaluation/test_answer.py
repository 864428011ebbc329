import re

import numpy as np
import pytest

from quantlib.evaluation.answer import Contender, Loss, answer
from quantlib.evaluation.intervals import difference

from .test_intervals import resampled


def contender(label, megabytes, loss, half_width=0.2, is_per_tensor=False):
    interval = Loss(loss, loss - half_width, loss + half_width, half_width / 2)
    return Contender(label=label, megabytes=megabytes, loss=interval, distance=loss, is_per_tensor=is_per_tensor)


def test_the_smallest_that_is_surely_within_the_tolerance_wins_and_of_one_size_the_closest():
    field = [contender("wide", 20, 0), contender("a", 10, 0.5), contender("b", 10.1, 0.1), contender("tiny", 5, 9)]
    decision = answer(field, "top1", 1, 1000)
    assert decision.choice == "b" and "about as small as a," in decision.text
    assert "is the smallest that" in answer(field[:2], "top1", 1, 1000).text


def test_a_smaller_format_that_the_samples_cannot_judge_is_named():
    decision = answer([contender("safe", 10, 0), contender("small", 5, 0.5, 1)], "top1", 1, 1000)
    assert decision.choice == "safe" and "cannot tell whether small" in decision.text


@pytest.mark.parametrize("is_per_tensor", [False, True])
def test_only_a_per_tensor_recipe_that_does_badly_gets_advice(is_per_tensor):
    decision = answer([contender("int8", 10, 9, is_per_tensor=is_per_tensor)], "top1", 1, 1000)
    assert decision.choice is None and ("per_channel" in decision.text) == is_per_tensor


def samples_asked_for(loss, samples):
    few = Contender(label="a", megabytes=1, loss=loss, distance=0, is_per_tensor=False)
    return int(re.search(r"About ([\d,]+) would", answer([few], "top1", 1, samples).text)[1].replace(",", ""))


def test_the_samples_that_it_asks_for_are_about_enough():
    def loss_on(samples):
        changes = np.resize([-100, 100, *[0] * 48], samples)
        return Loss.of(difference(resampled(changes), np.zeros(1001), samples, flip=100))

    needed = samples_asked_for(loss_on(100), 100)
    assert loss_on(needed).most == pytest.approx(1, rel=0.25)


@pytest.mark.parametrize(("samples", "flips"), [(24, 1), (50, 1), (100, 3)])
def test_they_are_enough_too_where_the_interval_ends_at_no_loss(samples, flips):
    def loss_on(count):
        changes = np.resize([-100] * flips + [0] * (samples - flips), count)
        change = difference(resampled(changes), np.zeros(1001), count, flip=100)
        return Loss.of(change._replace(delta_high=min(change.delta_high, 0)))  # as for agreement

    needed = samples_asked_for(loss_on(samples), samples)
    assert loss_on(needed // 2).least <= 1 < loss_on(needed).least
