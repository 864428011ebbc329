"""Block formats against gfloat and ml_dtypes."""

import math

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats as gfloat_formats

import quantlib as ql
from quantlib.codecs import blocks, cpu, portable

MX = {
    "mxfp8": gfloat_formats.format_info_mxfp8_e4m3,
    "mxfp6": gfloat_formats.format_info_mxfp6_e2m3,
    "mxfp4": gfloat_formats.format_info_mxfp4_e2m1,
    "mxint8": gfloat_formats.format_info_mxint8,
}
NAMES = [*MX, "nvfp4"]


@pytest.fixture(params=["numba", "torch"], autouse=True)
def either_path(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(cpu, "TYPES", set())


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) ** 3


@pytest.mark.parametrize("name", MX)
def test_mx_matches_gfloat(name):
    x = noise(40, 32) * 2.0 ** torch.linspace(-140, 120, 40).round().double()[:, None]
    # With 8 bits of significand, many elements are ties.
    x = torch.cat([x.float(), x.bfloat16().float()])
    expected = []
    for block in x.double().numpy():
        # gfloat's MXINT8 reaches -2, where ours is symmetric.
        limit = gfloat.compute_scale_amax(MX[name].etype.emax, block) * ql.get_format(name).max
        expected.append(gfloat.quantize_block(MX[name], block, gfloat.compute_scale_amax).clip(-limit, limit))
    assert np.array_equal(ql.fake_quantize(x, name), expected)
    assert np.array_equal(ql.fake_quantize(x.double(), name), expected)


@pytest.mark.parametrize("given_scale", [None, 0.01])
def test_nvfp4_matches_ml_dtypes(given_scale):
    x = (noise(200, 16) * torch.logspace(-8, 0, 200)[:, None]).numpy()
    tensor_scale = np.float32(given_scale or abs(x).max() / np.float32(448 * 6))
    relative = (abs(x).max(1, keepdims=True) / np.float32(6) / tensor_scale).clip(2**-9, 448)
    scales = relative.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * tensor_scale
    expected = (x / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales
    assert np.array_equal(ql.fake_quantize(torch.from_numpy(x), "nvfp4", given_scale), expected)


def test_exponents_come_from_the_bits():
    assert ql.fake_quantize(torch.tensor([[957.0], [127.99999]]), "mxfp8").tolist() == [[896], [112]]


@pytest.mark.parametrize("name", NAMES)
def test_rows_do_not_share_blocks(name):
    x, scale = noise(2, 40), 1.0
    louder = x * torch.tensor([[1], [1000]])
    assert torch.equal(ql.fake_quantize(louder, name, scale)[0], ql.fake_quantize(x[0], name, scale))
    assert torch.equal(ql.fake_quantize(x, name, scale)[:, 32:], ql.fake_quantize(x[:, 32:], name, scale))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinity_leave_their_neighbours_alone(name, axis):
    x = noise(32, 32)
    x[0, 0] = x[1, 1] = x[2, 2] = 0
    expected = ql.fake_quantize(x, name, axis=axis)
    x[0, 0], x[1, 1], x[2, 2] = math.nan, math.inf, -math.inf
    y = ql.fake_quantize(x, name, axis=axis)
    assert torch.equal(y[x.isfinite()], expected[x.isfinite()])
    assert y[0, 0].isnan()
    assert -math.inf < y[2, 2] < 0 < y[1, 1] < math.inf


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (2, 40)])
def test_zeros_stay_zeros_in_any_shape(name, shape):
    assert torch.equal(ql.fake_quantize(torch.zeros(shape), name), torch.zeros(shape))


@pytest.mark.parametrize("name", NAMES)
def test_split_blocks_and_their_scales_rebuild_the_result(name):
    format, x = ql.get_format(name), noise(3, 70, 5)
    split = blocks.split(x, format.block, 1)
    rounded = portable.round_nearest(split, format, portable.block_scales(split, format))
    assert torch.equal(blocks.join(rounded, x.shape, 1), ql.fake_quantize(x, name, axis=1))
