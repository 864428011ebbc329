import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.mac import Unit


def convolutions():
    layers = (
        nn.Conv2d(4, 8, (3, 2), 2, (2, 1), (2, 1), groups=2),
        nn.ReLU(),
        nn.Flatten(2),
        nn.Conv1d(8, 8, 3, groups=8),
    )
    return nn.Sequential(*layers, nn.Linear(18, 5)), torch.randn(3, 4, 7, 9)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [("int8", {"input_zero_point": True}), ("mixed_fp8", {}), ("fp8", {}), ("auto", {"same_family": True})],
)
def test_a_wide_unit_gives_what_the_simulation_gives(recipe, options):
    model, x = convolutions()
    plan = ql.select(ql.calibrate(model, [x]), recipe, **options)
    for backend in ("mac", Unit(summation="aligned"), Unit(summation="fixed")):
        torch.testing.assert_close(
            ql.apply(model, plan, backend=backend)(x), ql.apply(model, plan, backend="simulate")(x)
        )


def test_the_unit_decides_the_sums():
    model, x, unit = nn.Linear(300, 4, bias=False), torch.randn(5, 300), Unit(summation="aligned", accumulator_bits=12)
    quantized = ql.quantize(model, [x], "nia", backend=unit)
    [site] = ql.plan_of(quantized).sites
    a, b = ql.encode(x, "e4m3fn", site.input.scale), ql.encode(model.weight, "e4m3fn", site.weight.scale)
    expected = ql.mac.matmul(a, b.T, "e4m3fn", "e4m3fn", unit=unit, a_scale=site.input.scale, b_scale=site.weight.scale)
    torch.testing.assert_close(quantized(x), expected)
    assert not torch.allclose(ql.quantize(model, [x], "nia")(x), expected, atol=1e-2)


def test_what_the_unit_cannot_run_is_refused_and_never_simulated():
    model, x = nn.Sequential(nn.Linear(32, 4)), torch.randn(5, 32)
    for recipe, options, cause in [("mxfp8", {}, "per block"), ("int8", {"weight_candidates": "e4m3"}, "INT by FP")]:
        with pytest.raises(ValueError, match=f"layer '0'.*{cause}"):
            ql.quantize(model, [x], recipe, backend="mac", **options)
    quantized = ql.quantize(model, [x], "int8", backend="mac")
    with torch.no_grad():
        quantized[0].weight += 1e-4
    with pytest.raises(ValueError, match="its weight has changed"):
        quantized(x)
