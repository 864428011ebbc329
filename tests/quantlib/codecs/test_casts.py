"""fake_quantize, encode and decode against outside implementations, bit for bit."""

import math
import re
from functools import cache

import en_dtypes
import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantlib as ql
from quantlib.codecs import cpu
from quantlib.formats import FORMAT_NAMES, integer

TABLES = ["nf4", "posit8"]  # test_tables.py has them
ELEMENT_FORMATS = [name for name in FORMAT_NAMES if not ql.get_format(name).block and name not in TABLES]
INTEGER_RANGES = {f"int{bits}": (1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1) for bits in range(2, 9)}
INTEGER_RANGES |= {f"uint{bits}": (0, 2**bits - 1) for bits in range(2, 9)}
MINIFLOATS = [name for name in ELEMENT_FORMATS if name[0] == "e"]
NUMPY_TYPES = {
    "e5m2_ieee": ml_dtypes.float8_e5m2,
    "e4m3_ieee": ml_dtypes.float8_e4m3,
    "e4m3fn": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3": ml_dtypes.float8_e4m3,
    "e3m4": ml_dtypes.float8_e3m4,
    "e3m2fn": ml_dtypes.float6_e3m2fn,
    "e2m3fn": ml_dtypes.float6_e2m3fn,
    "e2m1fn": ml_dtypes.float4_e2m1fn,
    "hif8": en_dtypes.hifloat8,
}
# One format for each branch of the rule.
KINDS = ["e4m3fn", "int8", "uint8", "hif8", "e3m0fn", "e3m4_nosub"]
EVERY_16_BITS = torch.arange(1 << 16).to(torch.uint16)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered:RuntimeWarning")


@pytest.fixture(params=["numba", "torch"])
def either_path(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(cpu, "TYPES", set())


def with_neighbours(points):
    return torch.cat([points, *(points.nextafter(torch.full_like(points, end)) for end in (-math.inf, math.inf))])


def ties(name):
    """Each value and midpoint, with the places above the largest value where overflow could start."""
    values = ql.get_format(name).values().double()
    beyond = values[-1] + (values[-1] - values[-2]) * torch.tensor([0.5, 1, 2])
    return torch.cat([values, (values[1:] + values[:-1]) / 2, beyond, -beyond])


@cache
def hard_inputs(name):
    halves = [EVERY_16_BITS.view(dtype).float() for dtype in (torch.float16, torch.bfloat16)]
    x = torch.cat([*halves, with_neighbours(ties(name).float()), with_neighbours(torch.zeros(1))])
    return x[~x.isnan()]


def gfloat_format(name):
    """From the name alone, so that it owes nothing to the library. An unused top exponent reads as IEEE's."""
    e, m = map(int, re.match(r"e(\d)m(\d)", name).groups())
    is_finite, has_one_zero = "fn" in name, name.endswith("uz")
    return gfloat.FormatInfo(
        name,
        1 + e + m,
        m + 1,
        bias=2 ** (e - 1) - 1 + has_one_zero,
        is_signed=True,
        domain=gfloat.Domain.Finite if is_finite else gfloat.Domain.Extended,
        has_nz=not has_one_zero,
        num_high_nans=int(name.startswith("e4m3fn") and not has_one_zero) if is_finite else 2**m - 1,
        has_subnormals=True,
        is_twos_complement=False,
    )


def oracle(x, name):
    x = x.double().numpy()
    if name in INTEGER_RANGES:
        return torch.from_numpy(np.rint(x.clip(*INTEGER_RANGES[name])) + 0.0)
    if name == "hif8":
        return torch.from_numpy(x.clip(-32768, 32768).astype(np.float32).astype(en_dtypes.hifloat8).astype(np.float64))
    info = gfloat_format(name)
    if name.endswith("_nosub"):
        x = np.where(abs(x) < 2.0 ** (1 - info.bias), np.copysign(0, x), x)
    # gfloat overstates `max` in a format with subnormals only, so the limit comes from its codes.
    values = gfloat.decode_ndarray(info, np.arange(2**info.k))
    limit = values[np.isfinite(values)].max()
    return torch.from_numpy(gfloat.round_ndarray(info, x.clip(-limit, limit)))


@cache
def expected_values(name):
    return oracle(hard_inputs(name), name).float()


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.double().numpy(), expected.double().numpy()
    same = (actual == expected) & (np.signbit(actual) == np.signbit(expected)) | np.isnan(actual) & np.isnan(expected)
    assert same.all(), f"{actual[~same][:5]} instead of {expected[~same][:5]}"


@pytest.mark.parametrize("name", ELEMENT_FORMATS)
def test_every_format_rounds_as_its_oracle_does(name, either_path):
    x, expected = hard_inputs(name), expected_values(name)
    assert_same_bits(ql.fake_quantize(x, name), expected)
    assert_same_bits(ql.decode(ql.encode(x, name), name), expected)


@pytest.mark.parametrize("name", MINIFLOATS)
def test_minifloat_codes_mean_what_gfloat_says(name, either_path):
    info = gfloat_format(name)
    values = torch.from_numpy(gfloat.decode_ndarray(info, np.arange(2**info.k))).float()
    is_used = values.isfinite() | ("fn" in name or "ieee" in name)
    if name.endswith("_nosub"):
        is_used &= ~((values != 0) & (values.abs() < 2.0 ** (1 - info.bias)))
    codes = is_used.nonzero().flatten().byte()
    assert_same_bits(ql.decode(codes, name), values[is_used])
    unused = sorted({*range(256)} - {*codes.tolist()})
    for code in {*unused[:2], *unused[::29], *unused[-1:]}:
        with pytest.raises(ValueError, match=f"does not use the code {code:#04x}"):
            ql.decode(torch.tensor([0, code], dtype=torch.uint8), name)


@pytest.mark.parametrize("name", INTEGER_RANGES)
def test_integer_codes_are_twos_complement(name, either_path):
    low, high = INTEGER_RANGES[name]
    values = torch.arange(low, high + 1)
    codes = ql.encode(values.float(), name)
    assert torch.equal(codes.long(), values % 2 ** ql.get_format(name).bits)
    for code in {*range(256)} - {*codes.tolist()}:
        with pytest.raises(ValueError, match="does not use"):
            ql.decode(torch.tensor(code, dtype=torch.uint8), name)


@pytest.mark.parametrize("name", NUMPY_TYPES)
def test_codes_match_numpy_types(name, either_path):
    x, limit = hard_inputs(name), ql.get_format(name).max
    expected = x.clamp(-limit, limit).numpy().astype(NUMPY_TYPES[name])
    assert np.array_equal(ql.encode(x, name), expected.view(np.uint8))
    assert_same_bits(ql.fake_quantize(x, name), torch.from_numpy(expected.astype(np.float32)))


@pytest.mark.parametrize("name", ["e5m2_ieee", "e4m3_ieee", "e4m3fn", "hif8"])
def test_overflow_and_nan_take_the_formats_own_codes(name, either_path):
    nans = torch.tensor([math.nan, -math.nan])
    x = torch.cat([hard_inputs(name), nans])
    expected = x.numpy().astype(NUMPY_TYPES[name]).view(np.uint8)
    codes = ql.encode(x, name, saturate=False)
    assert np.array_equal(codes[:-2], expected[:-2])
    assert np.isnan(codes[-2:].numpy().view(NUMPY_TYPES[name]).astype(np.float32)).all()
    with_nan = ql.decode(ql.encode(x, name), name)
    assert_same_bits(with_nan, torch.cat([expected_values(name), nans]))


@pytest.mark.parametrize(
    ("name", "fits", "overflows"), [("e4m3", 247.9, 248), ("int8", -127.4, -127.5), ("uint8", -0.5, -0.6)]
)
def test_a_missing_code_is_an_error(name, fits, overflows, either_path):
    assert ql.encode(torch.tensor(fits), name, saturate=False) == ql.encode(torch.tensor(fits), name)
    with pytest.raises(ValueError, match="no code for overflow"):
        ql.encode(torch.tensor([overflows] * 40).float(), name, saturate=False)
    with pytest.raises(ValueError, match="no code for NaN"):
        ql.encode(torch.tensor([1.0] * 20 + [math.nan] + [1.0] * 20), name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["e4m3fn", "int8", "hif8"])
def test_16_bit_inputs_are_computed_in_float32(name, dtype, either_path):
    x = EVERY_16_BITS.view(dtype)
    for scale in (1.0, 0.0123, 3e-9):
        expected = oracle(x.float() / scale, name).float() * scale
        assert_same_bits(ql.fake_quantize(x, name, scale), expected.to(dtype))
    assert torch.equal(ql.encode(x[~x.isnan()], name, 0.3), ql.encode(x[~x.isnan()].float(), name, 0.3))


@pytest.mark.parametrize("name", [name for name in ELEMENT_FORMATS if name != "hif8"])
def test_float64_keeps_its_precision_beside_each_tie(name):
    x = with_neighbours(ties(name))
    for scale in (1.0, 2.0**-700):
        assert_same_bits(ql.fake_quantize(x * scale, name, scale), oracle(x, name) * scale)


def test_float64_hif8_ties_go_away_from_zero():
    values = ql.get_format("hif8").values().double()
    values = values[values >= 0]
    rounded = ql.fake_quantize(with_neighbours((values[1:] + values[:-1]) / 2), "hif8")
    assert_same_bits(rounded, torch.cat([values[1:], values[:-1], values[1:]]))


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"),
    [
        ("e4m3fn", [464, 465, 1000, math.inf, -math.inf, math.nan], [448, 448, 448, 448, -448, math.nan]),
        ("e4m3fn", [4.25, 4.75, 1.0625, 2**-10, 1.5 * 2**-9], [4, 5, 1, 0, 2**-8]),
        ("hif8", [1.0625, 2**-23, 0.999 * 2**-23, -(2**-30), 40960], [1.125, 2**-22, 0, 0, 32768]),
        ("e4m3_nosub", [0.999 * 2**-6, -(2**-7), 2**-6], [0, -0.0, 2**-6]),
        ("int8", [-128, -0.2, 2.5, math.nan], [-127, 0, 2, math.nan]),
    ],
)
def test_known_answers(name, inputs, outputs, either_path):
    assert_same_bits(ql.fake_quantize(torch.tensor(inputs), name), torch.tensor(outputs).float())


def test_tiny_scales_have_no_floor(either_path):
    x = torch.tensor([0.1, 0, 0.2], dtype=torch.float16)
    scale = x.float().max() / 57344
    torch.testing.assert_close(ql.fake_quantize(x, "e5m2", scale), x)
    tiny = ql.fake_quantize(x.float() * 2**-20, "e5m2", scale * 2**-20)
    assert_same_bits(tiny, ql.fake_quantize(x.float(), "e5m2", scale) * 2**-20)


@pytest.mark.parametrize("name", KINDS)
def test_the_scale_is_a_true_division(name, either_path):
    for scale in np.float32([0.1, 3, 7e-7, 1e-41]):
        x = with_neighbours(ties(name).float() * float(scale))
        expected = oracle(torch.from_numpy(x.numpy() / scale), name).float() * float(scale)
        assert_same_bits(ql.fake_quantize(x, name, scale), expected)
        assert_same_bits(ql.decode(ql.encode(x, name, scale), name, scale), expected)


@seeded
@given(
    st.sampled_from(ELEMENT_FORMATS),
    st.lists(st.floats(-(2.0**70), 2.0**70, width=32).filter(lambda x: x == 0 or abs(x) > 2**-80), min_size=1),
    st.integers(-30, 30),
)
def test_rounding_is_nearest_monotonic_idempotent_and_scalable(name, numbers, power):
    format, x = ql.get_format(name), torch.tensor(sorted(numbers))
    y, values = ql.fake_quantize(x, name), format.values().double()
    clipped = x.double().clamp(format.min, format.max).where(x.abs() >= format.flush_below, 0)
    assert torch.isin(y.double(), values).all()
    assert torch.equal((y - clipped).abs(), (values - clipped[:, None]).abs().amin(1))
    assert (y.diff() >= 0).all()
    assert_same_bits(ql.fake_quantize(y, name), y)
    assert_same_bits(ql.fake_quantize(x * 2.0**power, name, 2.0**power), y * 2.0**power)


@pytest.mark.parametrize("name", KINDS)
def test_stochastic_rounding_picks_a_neighbour_without_bias(name):
    format, draws, scale = ql.get_format(name), 2000, 0.25
    values = format.values().double()
    # A flushed value never rounds up.
    is_kept = (values[1:] * values[:-1] > 0) | (format.flush_below == 0)
    below, above = values[:-1][is_kept, None] * scale, values[1:][is_kept, None] * scale
    y = ql.fake_quantize(below.lerp(above, 0.3).float().expand(-1, draws), name, scale, seed=0)
    assert ((y == below) | (y == above)).all()
    assert ((y == above).double().mean(1) - 0.3).abs().max() < 5 * math.sqrt(0.3 * 0.7 / draws)
    settled = torch.cat([values.float(), torch.tensor([math.inf, -math.inf, math.nan, -0.0, format.flush_below * 0.9])])
    assert_same_bits(ql.fake_quantize(settled, name, seed=0), ql.fake_quantize(settled, name))


@pytest.mark.parametrize("name", ["e4m3", "mxfp4"])
def test_stochastic_rounding_follows_its_seed_alone(name):
    x, state = torch.linspace(-3, 3, 512).view(2, 4, 8, 8), torch.get_rng_state()
    first, generator = ql.fake_quantize(x, name, seed=7), torch.Generator().manual_seed(7)
    assert torch.equal(ql.fake_quantize(x.to(memory_format=torch.channels_last), name, seed=np.int64(7)), first)
    assert torch.equal(ql.fake_quantize(x, name, seed=generator), first)
    assert not torch.equal(ql.fake_quantize(x, name, seed=generator), first)
    assert not torch.equal(ql.fake_quantize(x, name, seed=8), first)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["e4m3", "mxfp4", "nvfp4"])
def test_gradients_pass_straight_through(name, either_path):
    x = torch.linspace(-500, 500, 80).view(2, 40).requires_grad_()
    y = ql.fake_quantize(x, name)
    assert torch.equal(y, ql.fake_quantize(x.detach(), name))
    y.mul_(3).sum().backward()
    assert torch.equal(x.grad, torch.full((2, 40), 3.0))


ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ql.fake_quantize([1.0], "e4m3"), "not list"),
        (lambda: ql.fake_quantize(ONES.int(), "e4m3"), "not torch.int32"),
        (lambda: ql.fake_quantize(ONES.to_sparse(), "e4m3"), "Sparse"),
        (lambda: ql.fake_quantize(ONES, "e4m3", 0), "positive and finite"),
        (lambda: ql.fake_quantize(ONES, "e4m3", math.nan), "one is nan"),
        (lambda: ql.fake_quantize(ONES, "e4m3", 1e-60), "in torch.float32"),
        (lambda: ql.fake_quantize(ONES, "e4m3", torch.tensor([1, -2, 3])), "one is -2"),
        (lambda: ql.fake_quantize(ONES, "e4m3", torch.tensor([1, math.nan, 3])), "one is nan"),
        (lambda: ql.fake_quantize(ONES, "e4m3", torch.ones(2)), "does not broadcast"),
        (lambda: ql.fake_quantize(ONES, "e4m3", [1, 2, 3]), "real number or a tensor of them, not list"),
        (lambda: ql.fake_quantize(ONES, "e4m3", seed=0.5), "seed must be"),
        (lambda: ql.fake_quantize(ONES, "mxfp8", 2.0), "finds its own scale"),
        (lambda: ql.fake_quantize(ONES, "nvfp4", ONES), "finds its own scale"),
        (lambda: ql.fake_quantize(ONES, "mxfp8", axis=2), "Axis 2"),
        (lambda: ql.fake_quantize(ONES, "mxfp8", axis=None), "Axis None"),
        (lambda: ql.encode(ONES, "mxfp8"), "scale per block"),
        (lambda: ql.encode(ONES, integer("int9", 9)), "do not fit uint8"),
        (lambda: ql.decode(ONES, "e4m3"), "uint8 tensor"),
        (lambda: ql.decode(ONES.byte().to_sparse(), "e4m3"), "Sparse"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
