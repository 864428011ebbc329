"""Formats that are tables of values, and those that users write down."""

import math

import ml_dtypes
import numpy as np
import pytest
import softposit
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

import quantlib as ql
from quantlib.formats import minifloat


def test_nf4_is_the_quantiles_that_qlora_defines():
    last = 1 - (1 / 30 + 1 / 32) / 2
    quantiles = np.union1d(-norm.ppf(np.linspace(0.5, last, 8)), norm.ppf(np.linspace(0.5, last, 9)))
    np.testing.assert_allclose(ql.get_format("nf4").code_values, quantiles / quantiles.max(), atol=1e-6)


def test_posit8_has_softposits_codes():
    def code_of(value):
        return softposit.posit_2(value, 8).v.v >> 24

    assert [*map(code_of, ql.get_format("posit8").code_values)] == [*range(256)]
    # Beyond this range a posit loses exponent bits, and its own rounding is no longer to the nearest value.
    x = torch.cat([2 ** (32 * torch.rand(2000) - 16), torch.arange(1, 1024) / 32])
    x = torch.cat([x, -x])
    assert ql.encode(x, "posit8").tolist() == [*map(code_of, x.tolist())]
    assert ql.decode(ql.encode(torch.tensor([math.nan, 3]), "posit8"), "posit8").tolist()[1] == 3


@settings(max_examples=40)
@given(st.integers(2, 256), st.sampled_from([1e-4, 1, 1e6]), st.sampled_from([0, 1]), st.integers(1, 700))
def test_a_table_rounds_to_its_nearest_value(size, spread, centre, length):
    generator = torch.Generator().manual_seed(size)
    values = torch.cat([centre + spread * torch.randn(size - 1, generator=generator), torch.tensor([2.0])]).unique()
    format = ql.Format.from_values("own", values[torch.randperm(len(values), generator=generator)].tolist())
    x = centre + 2 * spread * torch.randn(3, length, generator=generator)
    scale = torch.tensor([[1.0], [0.5], [4.0]])
    rounded = ql.fake_quantize(x * scale, format, scale) / scale
    least = (x.double()[..., None] - values.double()).abs().amin(-1)
    assert (rounded.double() - x.double()).abs().equal(least) and torch.isin(rounded, values).all()
    assert ql.decode(ql.encode(x, format), format).equal(rounded)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_table_saturates_and_keeps_nan(dtype):
    x = torch.tensor([math.inf, -math.inf, math.nan, 0.01] * 40, dtype=dtype)
    expected = torch.tensor([1, -1, math.nan, 0] * 40, dtype=dtype)
    torch.testing.assert_close(ql.fake_quantize(x, "nf4"), expected, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(ValueError, match="no code for NaN"):
        ql.encode(x, "nf4")
    with pytest.raises(ValueError, match="does not use the code 0x10"):
        ql.decode(torch.arange(17, dtype=torch.uint8), "nf4")


def test_a_file_defines_a_minifloat_with_its_own_bias(tmp_path):
    (path := tmp_path / "B11.YAML").write_text("exponent_bits: 4\r\nmantissa_bits: 3\r\nbias: 11\r\nTop: fnuz\r\n")
    assert ql.get_format(path) == minifloat("B11", 4, 3, "fnuz", bias=11)
    x = 8 * torch.randn(5000).clamp(-3, 3) ** 3 / 9
    expected = x.numpy().astype(ml_dtypes.float8_e4m3b11fnuz).view(np.uint8)
    assert np.array_equal(ql.encode(x, str(path)), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("values: [0, 1, 1]", "own has the value 1 more than once"),
        ("values: [0, .inf]", "own's values must be finite"),
        ("values: 3", "must be a list"),
        ("name: E4M3\nbits: 8", "built-in"),
        ("exponent_bits: 4", "mantissa_bits"),
        ("exponent_bits: 4\nmantissa_bits: 3\nbias: 500", "bias must be"),
        ("bits: 5\nsinged: false", "singed"),
        ("- 1", "defines no format"),
        ("bits: !!python/name:os.getcwd", "Cannot read"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, text, cause):
    (path := tmp_path / "own.yaml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        ql.get_format(path)
