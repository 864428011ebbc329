from dataclasses import replace

import pytest
import torch
from torch import nn

import quantlib as ql

from ..support import MODELS, Wrap, run


def true_damage(model, plan, x):
    exact, found = run(model, x).log_softmax(-1), {}
    for site in plan.sites:
        own = run(ql.apply(model, replace(plan, sites=(site,))), x).log_softmax(-1)
        found[site.layer] = float((exact.exp() * (exact - own)).sum(-1).mean())
    return found


def chain(depth):
    layers = [nn.Linear(24, 24) for _ in range(depth)]
    for number, layer in enumerate(layers):
        nn.init.orthogonal_(layer.weight)
        layer.weight.data[0, 0] = number % 5  # an outlier, which coarsens the layer's grid
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("make", [*MODELS, lambda: (chain(12), torch.randn(6, 24) / 20)])
def test_estimates_and_measurements_follow_the_true_damage(make):
    model, x = make()
    x = x.repeat(24, *[1] * (x.ndim - 1))
    plan = ql.select(ql.calibrate(model, [x], scope=["attention", "extra"]), "int5", scope=["attention", "extra"])
    with torch.inference_mode():
        ranking = ql.sensitivity(model, plan, x.split(48))
    truth = true_damage(model, plan, x)
    assert ranking.damage.is_monotonic_decreasing and set(ranking.layer) == set(truth)
    for row in ranking.itertuples():
        assert row.damage == pytest.approx(truth[row.layer], rel=0.03 if row.is_measured else 0.5, abs=1e-7)


def test_the_cost_does_not_grow_with_depth():
    def passes(depth):
        model, x, calls = chain(depth), torch.randn(8, 24), []
        plan = ql.select(ql.calibrate(model, [x]), "int8")
        ql.sensitivity(model, plan, [x], forward=lambda own, batch: calls.append(None) or own(batch))
        return len(calls)

    assert passes(8) == passes(30) < 8


@pytest.mark.parametrize("cut", [lambda self, x: self.tail(self.body(x).detach()), lambda self, x: run(self.body, x)])
def test_layers_that_no_gradient_reaches_are_measured(cut):
    model, x = Wrap(cut, body=chain(7), tail=nn.Linear(24, 3)).eval(), torch.randn(16, 24) / 20
    plan = ql.select(ql.calibrate(model, [x]), "int4")
    ranking = ql.sensitivity(model, plan, [x]).set_index("layer")
    assert ranking.damage.to_dict() == pytest.approx(true_damage(model, plan, x), rel=0.02)
