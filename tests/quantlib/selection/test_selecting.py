import itertools

import numpy as np
import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.recipes import RECIPES
from quantlib.selection.scale_rules import SCALE_RULES

from ..support import FP8, MODELS, cnn, formats_of, gpt, minmax, pair_errors, relative_error, run, with_weight

SHAPES = {
    "normal": torch.randn,
    "uniform": lambda *shape: torch.rand(shape) - 0.5,
    "relu": lambda *shape: torch.randn(shape).relu() ** 2,
    "heavy": lambda *shape: torch.randn(shape) * torch.randn(shape).mul(1.5).exp(),
}


def layer_with(shape, inputs=48, outputs=24):
    layer = nn.Linear(inputs, outputs)
    layer.weight.data = SHAPES[shape](outputs, inputs)
    return layer


@pytest.mark.parametrize(("input_shape", "weight_shape"), list(itertools.product(SHAPES, ("uniform", "heavy"))))
def test_the_mse_recipes_pick_the_pair_that_brute_force_does(input_shape, weight_shape):
    layer, x = layer_with(weight_shape), SHAPES[input_shape](300, 48)
    errors, calibration = pair_errors(layer, x, (*FP8, "int8")), ql.calibrate(layer, [x])
    allowed = {
        "all_mixed": list(errors),
        "mixed_fp8": [pair for pair in errors if "int8" not in pair],
        "limited_mix": [pair for pair in errors if pair.count("int8") != 1],
    }
    assert [len(pairs) for pairs in allowed.values()] == [25, 16, 17]
    for recipe, pairs in allowed.items():
        assert formats_of(ql.select(calibration, recipe)) == min(pairs, key=errors.get)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "make", [lambda: (nn.Linear(128, 96), (8, 700, 128)), lambda: (nn.Conv2d(16, 64, 3, padding=1), (8, 16, 24, 24))]
)
def test_on_a_large_layer_the_sampled_search_is_near_the_exhaustive_one(shape, make):
    layer, size = make()
    x = SHAPES[shape](*size)
    errors, calibration = pair_errors(layer, x, (*FP8, "int8")), ql.calibrate(layer, x.split(2))
    exhaustive = ql.select(calibration, "all_mixed", search="exhaustive", batches=x.split(2))
    assert formats_of(exhaustive) == min(errors, key=errors.get)
    assert errors[formats_of(ql.select(calibration, "all_mixed"))] <= 1.1 * min(errors.values())


@pytest.mark.parametrize("shape", SHAPES)
def test_resolution_follows_the_papers_formula(shape):
    def mean_square_step(x, name):
        bias, mantissa = 2 ** (int(name[1]) - 1) - 1, int(name[3])
        scale = x.abs().max() / ql.get_format(name).max
        steps = scale * 2 ** ((x.abs() / scale).log2().floor().clamp(min=1 - bias) - mantissa)
        return (steps.double() * (x != 0)).square().mean()

    layer, x = layer_with(shape), SHAPES[shape](300, 48)
    expected = tuple(min(FP8, key=lambda name, t=t: mean_square_step(t, name)) for t in (x, layer.weight.detach()))
    assert formats_of(ql.select(ql.calibrate(layer, [x], rows=0), "mixed_fp8_r")) == expected


def test_the_authors_log_criterion_goes_wrong_after_a_relu():
    calibration = ql.calibrate(layer_with("normal"), [torch.randn(300, 48).relu()])
    assert formats_of(ql.select(calibration, "mixed_fp8_r"))[0] == "e2m5"
    assert formats_of(ql.select(calibration, "mixed_fp8_r", selector="log_resolution"))[0] == "e5m2"


def test_w4a8_clips_its_weights_where_the_error_is_least():
    layer = layer_with("normal", 256, 64)
    weight, site = layer.weight.detach(), ql.select(ql.calibrate(layer, [torch.randn(99, 256)]), "w4a8").sites[0]

    def error(name, scale):
        return float((ql.fake_quantize(weight, name, scale) - weight).square().mean())

    format = ql.get_format(site.weight.format)
    tops = [float(weight.abs().max()) * percent / 100 for percent in range(21, 101)]
    assert (format.bits, ql.get_format(site.input.format).bits) == (4, 8)
    assert error(format, site.weight.scale) <= 1.002 * min(error(format, top / format.max) for top in tops)


def test_quantile_is_a_moving_average_of_batch_peaks():
    layer = nn.Linear(2, 2)
    site = ql.select(ql.calibrate(layer, [torch.full((1, 2), v) for v in (1.0, -101.0, 2.0)]), "hif8_quantile").sites[0]
    assert site.input.scale == pytest.approx(2 / 16)
    assert site.weight.scale == float(layer.weight.detach().abs().max() / 16)


@pytest.mark.parametrize("percentile", [50, 99, 99.9, 100])
def test_percentile_agrees_with_numpy(percentile):
    x = SHAPES["heavy"](500, 48)
    plan = ql.select(
        ql.calibrate(layer_with("normal"), x.split(64)), "e4m3", input_scale="percentile", percentile=percentile
    )
    assert plan.sites[0].input.scale * 240 == pytest.approx(np.percentile(x.abs(), percentile), rel=2**-7)


LOSSES = {
    "mse": lambda y, exact: (y - exact).square().mean(),
    "cosine": lambda y, exact: 1 - torch.cosine_similarity(y.flatten().double(), exact.flatten().double(), 0),
    "own": lambda y, exact: (y - exact).abs().max(),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("inputs", [16, 256])
def test_ofmr_is_never_worse_than_two_separate_searches(loss, inputs):
    layer, x = nn.Linear(inputs, 32), SHAPES["heavy"](200, inputs) * 9
    weight, exact, factors = layer.weight.detach(), run(layer, x), [2.0**k for k in range(-5, 6)]

    def error(input_scale, weight_scale):
        a, b = (
            t if s is None else ql.fake_quantize(t, "hif8", s) for t, s in ((x, input_scale), (weight, weight_scale))
        )
        return float(LOSSES[loss](with_weight(layer, a, b), exact))

    site = ql.select(ql.calibrate(layer, [x]), "hif8_ofmr", loss=LOSSES[loss] if loss == "own" else loss).sites[0]
    separate = min(factors, key=lambda s: error(s, None)), min(factors, key=lambda s: error(None, s))
    assert site.input.scale in factors and site.weight.scale in factors
    assert error(site.input.scale, site.weight.scale) <= error(*separate) * (1 + 1e-5)


@pytest.mark.parametrize("rule", [rule for rule in SCALE_RULES if rule != "one"])
@pytest.mark.parametrize("recipe", ["int8", "hif8", "all_mixed", "mixed_fp8_r"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_every_scale_rule_goes_with_every_kind_of_recipe(rule, recipe, per_channel):
    layer, x = layer_with("normal", 16, 8), torch.randn(64, 16)
    quantized = ql.quantize(layer, [x], recipe, input_scale=rule, weight_scale=rule, per_channel=per_channel)
    assert 0 < relative_error(run(quantized, x), run(layer, x)) < 0.06


def test_hif8_wins_a_mix_where_range_matters():
    layer, x = nn.Linear(2, 1, bias=False), torch.randn(50, 2) * torch.tensor([1, 1e-3])
    layer.weight.data = torch.tensor([[1e-3, 1.0]])
    assert formats_of(ql.select(ql.calibrate(layer, [x]), "all_mixed", candidates=["int8", "hif8"])) == ("hif8", "hif8")


def test_uint8_is_kept_from_signed_values():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    frame = ql.select(ql.calibrate(model, [torch.randn(9, 4)]), "uint8").to_frame()
    assert list(frame.input_format) == ["int8", "uint8"] and set(frame.weight_format) == {"int8"}


@pytest.mark.parametrize("option", ["per_channel", "smoothing", "compensation", "bias_correction"])
def test_each_refinement_lowers_the_error_on_unseen_data(option):
    layer = layer_with("normal", 64, 32)
    layer.weight.data *= torch.randn(32, 1).exp()
    gains, mixing = torch.randn(64).exp(), torch.randn(8, 64)
    x = (torch.randn(4000, 8) @ mixing + torch.randn(4000, 64) + 3) * gains
    layer.weight.data /= gains
    plain, refined = (
        ql.quantize(layer, [x[:2000]], "int8", weight_candidates="int6", **{option: on}) for on in (False, True)
    )
    before, after = (relative_error(run(model, x[2000:]), run(layer, x[2000:])) for model in (plain, refined))
    assert after < 0.9 * before


WITH_FLOAT_HEAD = ("hif8_cast", "hif8_quantile", "mxint8", "nvfp4", "fp8", "w8a8", "w4a16")


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("recipe", [*RECIPES, "mxint8", "nvfp4"][1:])
def test_every_recipe_quantizes_every_layer_and_repeats_exactly(make, recipe):
    model, x = make()
    calibration = ql.calibrate(model, [x])
    plan = ql.select(calibration, recipe)
    in_float = {"lm_head"} if make is gpt and recipe in WITH_FLOAT_HEAD else set()
    assert {site.layer for site in plan.sites} == calibration.sites.keys() - in_float
    assert plan == ql.select(calibration, recipe) == ql.select(ql.calibrate(model, [x]), recipe)
    assert 0 < relative_error(run(ql.apply(model, plan), x), run(model, x)) < 0.4


def test_include_exclude_and_overrides():
    model, x = cnn()
    overrides = {"3": "e5m2", "[47]": {"weight_candidates": ["int4"]}}
    plan = ql.select(ql.calibrate(model, [x]), "int8", include=["[0-6]"], exclude="0", overrides=overrides)
    assert [(site.layer, *formats_of(plan, n)) for n, site in enumerate(plan.sites)] == [
        ("3", "e5m2", "e5m2"),
        ("4", "int8", "int4"),
    ]
    assert set(plan.skipped) == {"0", "7"}
    quantized = ql.apply(model, plan)
    assert quantized[7].weight.equal(model[7].weight)
    assert quantized[4].weight.equal(minmax(model[4].weight.detach(), "int4"))


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("all_mixd", {}, "all_mixed"),
        ("int8", {"per_chanel": True}, "per_channel"),
        ("int8", {"input_scale": "minimax"}, "minmax"),
        ("int8", {"per_channel": "no"}, "true or false"),
        ("int8", {"percentile": 0.999}, "99.99"),
        ("int8", {"exclude": "stem"}, "No layer matches"),
        ("int8", {"exclude": "*"}, "No layer is left"),
        ("int8", {"overrides": {"0": {"scope": "extra"}}}, "whole model"),
        ("int8", {"scope": "attention"}, "scope='attention'"),
        ("int8", {"weight_candidates": "e4m3", "same_family": True}, "no pair"),
        ("all_mixed", {"search": "exhaustive"}, "batches="),
        ("all_mixed", {"search": "exhaustive", "batches": iter([])}, "never reached"),
    ],
)
def test_a_bad_recipe_names_its_cause(recipe, options, message):
    model, x = cnn()
    with pytest.raises(ValueError, match=message):
        ql.select(ql.calibrate(model, [x]), recipe, **options)


@pytest.mark.parametrize("candidates", [["uint8", "e3m4"], ["int8"]])
def test_auto_keeps_an_8_bit_image_as_it_is(candidates):
    pixels = torch.randint(256, (4, 3, 16, 16))
    mean, std = torch.rand(2, 3, 1, 1) + 0.1
    layer, x = nn.Conv2d(3, 8, 3, padding=1), (pixels / 255 - mean) / std
    quantized = ql.quantize(layer, [x], "auto", candidates=candidates)
    site = ql.plan_of(quantized).sites[0]
    kept = (pixels < 255) | ("uint8" in candidates)  # symmetric INT8 is one level short
    assert site.round_input(x, -3).sub(x)[kept].abs().max() < 1e-5
    assert ql.plan_of(ql.quantize(layer, [torch.randn_like(x)], "auto")).sites[0].offset is None


def test_auto_survives_channels_that_calibration_found_quiet():
    layer = nn.Linear(256, 16)
    x = 0.01 * torch.randn(4000, 256) + (torch.rand(4000, 256) < 0.01) * torch.randn(4000, 256).mul(0.2).add(5)
    errors = [
        relative_error(run(ql.quantize(layer, [x[:32]], recipe), x), run(layer, x)) for recipe in ("auto", "int8")
    ]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("options", [{"quantize_head": True}, {"include": "lm_head"}])
def test_a_head_is_quantized_when_asked_for(options):
    model, tokens = gpt()
    assert "lm_head" in {site.layer for site in ql.plan_of(ql.quantize(model, [tokens], "nvfp4", **options)).sites}


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("mxfp8", {"per_channel": True}),
        ("mxfp8", {"input_scale": "percentile"}),
        ("int8", {"percentile": 99}),
        ("nia", {"exact_pixels": True}),
        ("nia", {"weight_zero_point": True}),
        ("nvfp4", {"group_size": 64}),
    ],
)
def test_an_option_with_nothing_to_act_on_is_refused_before_calibration(recipe, options):
    batches = (pytest.fail("it began to calibrate") for _ in "1")
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.* would change nothing"):
        ql.quantize(nn.Linear(4, 4), batches, recipe, **options)


@pytest.mark.parametrize(("recipe", "options"), [("mxfp4", {}), ("nvfp4", {}), ("int4", {"group_size": 16})])
def test_compensation_works_in_blocks_and_groups(recipe, options):
    layer, x = nn.Linear(64, 48), torch.randn(1200, 8) @ torch.randn(8, 64) + 0.1 * torch.randn(1200, 64)
    weight_only = {"candidates": [], "weight_candidates": recipe, **options}
    plain, refined = (ql.quantize(layer, [x[:800]], recipe, **weight_only, compensation=on) for on in (False, True))
    before, after = (relative_error(run(model, x[800:]), run(layer, x[800:])) for model in (plain, refined))
    assert after < 0.7 * before


def test_compensation_leaves_pruned_weights_at_zero():
    layer, x = nn.Linear(32, 32), torch.randn(300, 6) @ torch.randn(6, 32)
    layer.weight.data[:, ::3] *= torch.rand(32, 11) > 0.5
    assert not ql.quantize(layer, [x], "int4", compensation=True).weight[layer.weight == 0].any()


def test_a_plan_keeps_each_options_error():
    layer, x = nn.Linear(16, 8), torch.randn(200, 16)
    options = ql.select(ql.calibrate(layer, [x]), "mixed_fp8").options()
    assert len(options) == 16
    exact, measured = pair_errors(layer, x, FP8), options[~options.is_estimate]
    ratios = [row.error / exact[row.input, row.weight] for row in measured.itertuples()]
    assert max(ratios) == pytest.approx(min(ratios), rel=1e-3)


def test_guarded_clip_leaves_headroom_except_above_a_ceiling():
    def top(x):
        plan = ql.select(ql.calibrate(nn.Linear(8, 2), [x]), "uint8", input_scale="guarded_clip")
        return 255 * plan.sites[0].input.scale

    x = 8 * torch.rand(500, 8)
    assert top(x) > 1.2 * x.max() and top(x.clamp(max=6)) == pytest.approx(6)
