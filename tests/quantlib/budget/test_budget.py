import itertools
from collections import namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import quantlib as ql
from quantlib.budget import planning
from quantlib.budget.allocating import allocate, least_bits
from quantlib.calibration.moments import Moments
from quantlib.selection import gptq

from ..support import MODELS, Wrap, cnn, language_model, relative_error, run

Option = namedtuple("Option", "bits damage")
MENUS = st.lists(st.lists(st.builds(Option, st.integers(1, 99), st.floats(0, 9)), min_size=1, max_size=4), max_size=4)


@given(MENUS, st.integers(0, 200))
def test_the_allocation_is_the_best_of_all_that_fit(menus, spare):
    budget = least_bits(menus) + spare
    fitting = [own for own in itertools.product(*menus) if sum(option.bits for option in own) <= budget]
    chosen = tuple(allocate(menus, budget))
    assert chosen in fitting
    assert sum(own.damage for own in chosen) == pytest.approx(min(sum(o.damage for o in own) for own in fitting))


def test_the_factors_solve_the_regression_that_the_moments_pose():
    x, weight = (
        torch.randn(2, 40000, 300) @ torch.randn(2, 300, 300).tril().mul(0.02).add(torch.eye(300)) + 1,
        torch.randn(2, 5, 300),
    )
    moments = Moments(x)
    for part in x.split(9000, 1):
        moments.add(part, part)
    covariance = torch.stack([own.T.cov(correction=0) for own in x])
    torch.testing.assert_close(moments.covariance(True), covariance, atol=1e-4, rtol=1e-4)
    assert relative_error(gptq.feedback_from_moments(moments, None, True).solve(weight @ covariance), weight) < 0.04


@pytest.mark.parametrize("make", [*MODELS, language_model, lambda: language_model("mixtral")])
def test_each_budget_is_kept_and_more_bits_do_less_damage(make, monkeypatch, tmp_path):
    model, x = make()
    analyses, analyse = [], planning.analyse
    monkeypatch.setattr(planning, "analyse", lambda *args: analyses.append(None) or analyse(*args))
    calibration, errors = ql.calibrate(model, batches := x.split(2), hessians=True), []
    for bits in (4.2, 7):
        plan = ql.select(calibration, "auto", batches=batches, bits=bits, input_bits=16)
        assert bits - 0.5 < plan.bits <= bits and not any(site.input for site in plan.sites)
        errors.append(relative_error(run(quantized := ql.apply(model, plan), x), run(model, x)))
    assert errors[1] < errors[0] / 2 and len(analyses) == 1
    ql.save_quantized(quantized, tmp_path / "model.safetensors")
    assert run(ql.load_quantized(model, tmp_path / "model.safetensors"), x).equal(run(quantized, x))


def test_the_bits_go_to_the_layer_that_matters():
    model = Wrap(lambda self, x: self.loud(x) + 0.03 * self.quiet(x), loud=nn.Linear(128, 64), quiet=nn.Linear(128, 64))
    frame = ql.plan_of(ql.quantize(model, [torch.randn(600, 128)], "auto", bits=4.5)).to_frame().set_index("layer")
    assert frame.bits["loud"] > 6 and frame.bits["quiet"] < 3


def test_a_later_layer_makes_up_for_an_earlier_one_through_the_residual_sum():
    def forward(self, x):
        x = self.first(x)
        return x + self.second(x)

    model, x = Wrap(forward, first=nn.Linear(16, 64), second=nn.Linear(64, 64)), torch.randn(3000, 16)
    ruined = {"first": ql.get_recipe("int3", candidates=[], weight_candidates="int3")}
    plain = ql.quantize(model, [x[:2000]], "int8", overrides=ruined)
    fitted = ql.quantize(model, [x[:2000]], "auto", bits=8, input_bits=16, overrides=ruined)
    before, after = (relative_error(run(own, x[2000:]), run(model, x[2000:])) for own in (plain, fitted))
    assert after < before / 3


def test_a_head_that_reads_every_block():
    def forward(self, x):
        return self.head(sum(x := block(x) for block in self.blocks))

    model = Wrap(forward, blocks=nn.ModuleList(nn.Linear(32, 32) for _ in range(3)), head=nn.Linear(32, 4))
    quantized = ql.quantize(model, [x := torch.randn(300, 32)], "auto", bits=7)
    assert relative_error(run(quantized, x), run(model, x)) < 0.05


def test_candidates_overrides_and_input_bits_bound_the_search():
    model, x = cnn()
    options = {"candidates": ["int4", "int8"], "overrides": {"7": "e4m3fn"}}
    frame = ql.plan_of(ql.quantize(model, [x], "auto", bits=6, input_bits=4, **options)).to_frame()
    assert set(frame.weight_format[:-1]) <= {"int4", "int8"} and set(frame.input_format[:-1]) == {"int4"}
    assert frame.weight_format.iloc[-1] == frame.input_format.iloc[-1] == "e4m3fn"


def test_a_budget_for_vllm_exports(tmp_path):
    pytest.importorskip("compressed_tensors")
    import transformers

    from ..export.test_compressed_tensors import check_the_rules_of_vllm

    model, tokens = language_model()
    quantized = ql.quantize(model, tokens.split(4), "auto", bits=4.5, input_bits=16, target="vllm")
    ql.export_compressed_tensors(quantized, tmp_path)
    check_the_rules_of_vllm(tmp_path, model)
    exact, loaded = run(model, tokens), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(run(loaded, tokens), exact) == pytest.approx(
        relative_error(run(quantized, tokens), exact), 0.05
    )


def test_max_drop_gives_the_smallest_plan_that_was_measured_within_it():
    model, x, judged = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(900, 64), {}

    def judge(quantized):
        return judged.setdefault(
            ql.plan_of(quantized).bits, relative_error(run(quantized, x[600:]), run(model, x[600:]))
        )

    bits = ql.plan_of(ql.quantize(model, [x[:600]], "auto", max_drop=0.05, judge=judge)).bits
    assert bits == min(own for own, loss in judged.items() if loss <= 0.05)
    assert any(bits - 0.75 < own < bits for own in judged)
    with pytest.raises(ValueError, match=r"No plan is within max_drop=0: the largest, at .* bits, loses"):
        ql.quantize(model, [x[:600]], "auto", max_drop=0, judge=judge)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 1.5}, r"the least that these options allow is 2\.25"),
        ({"bits": 5, "candidates": ["int8"]}, r"the least that these options allow is 8\.25"),
        ({"bits": 5, "target": "onnx"}, r"the least that these options allow is 8\.5"),
        ({"bits": "4"}, "must be a number"),
        ({"bits": 4, "input_bits": 6}, "4, 8 or 16"),
        ({"input_bits": 16}, "needs bits or max_drop"),
        ({"bits": 4, "max_drop": 1}, "not both"),
        ({"max_drop": 1}, "judge"),
        ({"bits": 4, "rounding": "stochastic"}, "rounding cannot be set"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        ql.quantize(nn.Linear(64, 8), [torch.randn(32, 64)], "auto", **options)
