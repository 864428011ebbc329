"""Granularities, zero points, optional sides and users' own formats, against arithmetic written out here."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import quantlib as ql
from quantlib.formats import integer, minifloat
from quantlib.plan.packing import pack_bits, unpack_bits

from ..support import run

TABLE = [-1, -0.62, -0.3, -0.11, 0, 0.2, 0.55, 1]


def weight_only(layer, format, **options):
    return ql.quantize(layer, None, "int8", candidates=[], weight_candidates=[format], **options)


@pytest.mark.parametrize("options", [{}, {"weight_zero_point": True, "weight_scale": "clip"}])
def test_a_group_wider_than_the_layer_takes_no_more_memory_than_one_that_fits(options):
    layer = nn.Linear(12, 5)
    wide, fitting = (weight_only(layer, "int4", group_size=size, **options) for size in (1 << 40, 12))
    assert wide.weight.equal(fitting.weight) and not wide.weight.equal(layer.weight)


def test_a_weight_only_plan_leaves_inputs_alone():
    layer, x = nn.Linear(12, 5), torch.randn(7, 12)
    quantized = weight_only(layer, "int4")
    assert ql.plan_of(quantized).sites[0].input is None
    assert run(quantized, x).equal(nn.functional.linear(x, quantized.weight, layer.bias))


def test_each_group_has_its_own_scale_and_the_last_may_be_short():
    layer = nn.Linear(20, 3)
    quantized = weight_only(layer, "int4", group_size=8)
    for weight, rounded in zip(layer.weight.split(8, 1), quantized.weight.split(8, 1), strict=True):
        scale = (weight.abs().amax(1, keepdim=True) / 7).bfloat16().float()
        assert rounded.equal((weight / scale).round().clamp(-7, 7) * scale)


def test_a_zero_point_agrees_with_torchs_fake_quantization():
    layer, x = nn.Linear(9, 4), torch.rand(50, 9) * 3 - 0.5
    quantized = ql.quantize(layer, [x], "int8", input_zero_point=True, weight_zero_point=True, per_channel=True)
    site = ql.plan_of(quantized).sites[0]
    assert site.input.zero_point == round(float(255 * -x.min() / (x.max() - x.min())))
    inputs = torch.fake_quantize_per_tensor_affine(x, site.input.scale, site.input.zero_point, 0, 255)
    weight = torch.fake_quantize_per_channel_affine(layer.weight, site.weight.scale, site.weight.zero_point, 0, 0, 255)
    torch.testing.assert_close(run(quantized, x), nn.functional.linear(inputs, weight, layer.bias))


@given(st.lists(st.floats(-2, 2, width=32), min_size=1))
def test_a_table_of_values_rounds_to_its_nearest(numbers):
    x, values = torch.tensor(numbers), torch.tensor(TABLE)
    rounded = ql.fake_quantize(x, ql.Format.from_values("table", TABLE))
    assert torch.isin(rounded, values).all()
    torch.testing.assert_close((rounded - x).abs(), (x[:, None] - values).abs().amin(1))


def test_a_format_is_what_its_values_say_whatever_its_name_or_spacing():
    e2m1 = ql.get_format("e2m1fn")
    gapped = replace(e2m1, code_values=[None if value in (3, -3) else value for value in e2m1.code_values])
    assert ql.fake_quantize(torch.tensor([2.9, 3.2]), gapped).tolist() == [2, 4]
    assert len(weight_only(nn.Linear(64, 64), integer("int8", 3)).weight.unique()) == 7


@given(st.integers(1, 16), st.integers(1, 70))
def test_codes_of_any_width_pack_without_waste(bits, count):
    codes = torch.randint(2**bits, (count,), dtype=torch.int32)
    packed = pack_bits(codes, bits)
    assert packed.numel() == -(-count * bits // 8) and unpack_bits(packed, bits, [count]).int().equal(codes)


@pytest.mark.parametrize(
    ("format", "options", "bits"),
    [
        (minifloat("mine", 2, 2), {}, 5),
        (ql.Format.from_values("table", TABLE), {}, 3),
        ("int4", {}, 4),
        ("int4", {"group_size": 32, "weight_zero_point": True}, 4 + (16 + 4) / 32),
        ("nvfp4", {}, 4.5),
        ("mxfp6", {}, 6.25),
    ],
    ids=str,
)
def test_a_saved_weight_takes_its_true_width(format, options, bits, tmp_path):
    layer, x = nn.Linear(1024, 512, bias=False), torch.randn(8, 1024)
    quantized = ql.quantize(layer, [x], format, **options)
    ql.save_quantized(quantized, path := tmp_path / "model.safetensors")
    assert ql.plan_of(quantized).bits == pytest.approx(bits, abs=1e-3)
    assert 8 * path.stat().st_size / layer.weight.numel() == pytest.approx(bits, abs=0.1)
    assert run(ql.load_quantized(nn.Linear(1024, 512, bias=False), path), x).equal(run(quantized, x))


def test_a_users_format_reloads_in_a_process_that_never_built_it(tmp_path):
    quantized = ql.quantize(nn.Linear(8, 8), [torch.eye(8)], "auto", candidates=[minifloat("mine", 2, 2)])
    ql.save_quantized(quantized, tmp_path / "model.safetensors")
    script = "import torch, quantlib as ql; model = ql.load_quantized(torch.nn.Linear(8, 8), 'model.safetensors')"
    printed = subprocess.check_output(
        [sys.executable, "-c", f"{script}; print(model(torch.eye(8)).tolist())"], cwd=tmp_path
    )
    assert printed.decode().strip() == str(run(quantized, torch.eye(8)).tolist())
