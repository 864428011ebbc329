"""The unit against exact rational arithmetic."""

import itertools
import math
from fractions import Fraction
from functools import cache, reduce

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantlib as ql
from quantlib.formats import FORMAT_NAMES, integer, minifloat
from quantlib.mac import Unit, dot, matmul, multiplier_for

TORCH_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
ELEMENT_FORMATS = [name for name in FORMAT_NAMES if not ql.get_format(name).block and name != "nf4"]
INTEGERS = [name for name in ELEMENT_FORMATS if ql.get_format(name).is_integer]
FLOATS = [name for name in ELEMENT_FORMATS if name not in INTEGERS]
FLOATS_8 = [name for name in FLOATS if ql.get_format(name).bits == 8]
ORDERS = ["pairwise", "halving", "sequential"]
WIDTHS, BITS = st.integers(1, 20), st.none() | st.integers(12, 32)
FP32_MAX = Fraction(2**24 - 1) * 2**104
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)


@cache
def table(name):
    """The used codes and their values. Torch decodes the 16-bit formats, independently of the library."""
    if name in TORCH_TYPES:
        codes = torch.arange(1 << 16)
        return codes, codes.to(torch.uint16).view(TORCH_TYPES[name]).double()
    used = {code: value for code, value in enumerate(ql.get_format(name).code_values) if value is not None}
    return torch.tensor(list(used)), torch.tensor(list(used.values()), dtype=torch.float64)


def codes(values, name):
    values = torch.tensor(values, dtype=torch.float32)
    return values.to(TORCH_TYPES[name]).view(torch.uint16) if name in TORCH_TYPES else ql.encode(values, name)


def to_fp32(exact, saturate=False, mantissa_bits=23):
    """The nearest FP32 number to a Fraction, with ties to even. Inf and NaN are floats, and pass."""
    if isinstance(exact, float) or exact == 0:
        return exact
    binade = abs(exact.numerator).bit_length() - exact.denominator.bit_length()  # the denominator is a power of two
    step = Fraction(2) ** (max(binade, -126) - mantissa_bits)
    rounded = round(exact / step) * step
    if abs(rounded) <= (largest := (2 - Fraction(2) ** -mantissa_bits) * 2**127):
        return rounded
    return (largest if saturate else math.inf) * (1 if exact > 0 else -1)


def rational(value):
    return Fraction(value) if math.isfinite(value) else value


def reference(a, b, lanes, unit):
    """The documented datapath, on values."""

    def add(x, y):
        return to_fp32(x + y, unit.saturate)

    def tree(terms):
        if unit.order == "sequential" or len(terms) == 1:
            return reduce(add, terms)
        if unit.order == "halving":
            return add(tree(terms[::2]), tree(terms[1::2]))
        left = 1 << (len(terms) - 1).bit_length() - 1
        return add(tree(terms[:left]), tree(terms[left:]))

    products = [to_fp32(rational(x) * rational(y), unit.saturate) for x, y in zip(a, b, strict=True)]
    products += [Fraction(0)] * (-len(products) % (lanes * unit.width))
    sums = [tree(products[start : start + unit.width]) for start in range(0, len(products), unit.width)]
    cycles = [reduce(add, sums[start : start + lanes]) for start in range(0, len(sums), lanes)]
    kept = (unit.accumulator_bits or 32) - 9
    return float(reduce(lambda total, own: to_fp32(total + own, unit.saturate, kept), cycles, Fraction(0)))


LEAST_EXPONENTS = {"e5m2": -14, "e4m3": -6, "e3m4": -2, "e2m5": 0, "e4m3fn": -6, "e5m2_ieee": -14}
LEAST_EXPONENTS |= {"hif8": -19, "fp16": -14, "bf16": -126}


def aligned_reference(a, b, formats, step, unit):
    def exponent(value, least):
        return max(math.frexp(value)[1] - 1, least)

    total, bits = Fraction(0), unit.accumulator_bits or 32
    for start in range(0, len(a), step):
        pairs = list(zip(a[start : start + step], b[start : start + step], strict=True))
        if specials := [own for own in (float(total), *(x * y for x, y in pairs)) if not math.isfinite(own)]:
            total = sum(specials)
            continue
        least = [LEAST_EXPONENTS[name] for name in formats]
        terms = [(Fraction(x * y), exponent(x, least[0]) + exponent(y, least[1])) for x, y in pairs if x * y]
        terms += [(total, exponent(total, -126))] * bool(total)
        grid = Fraction(2) ** (max((own for _, own in terms), default=0) + 2 - (unit.window or bits - 6))
        total = to_fp32(
            sum((math.trunc(term / grid) * grid for term, _ in terms), Fraction(0)), unit.saturate, bits - 9
        )
    return float(total)


def fixed_reference(a, b, formats, unit):
    exact = sum(rational(x) * rational(y) for x, y in zip(a, b, strict=True)) + Fraction(0)
    if isinstance(exact, float) or not unit.accumulator_bits:
        return float(to_fp32(exact))
    step = math.prod(Fraction(table(name)[1].abs().nan_to_num(1).unique()[1].item()) for name in formats)
    half = 2 ** (unit.accumulator_bits - 1)
    return float(to_fp32(((exact / step + half) % (2 * half) - half) * step))


def assert_same_bits(actual, expected):
    expected = torch.as_tensor(expected, dtype=torch.float32)
    expected = expected.view(torch.int32).masked_fill(expected.isnan(), 0x7FC00000)
    assert actual.dtype == torch.float32
    assert actual.shape == expected.shape
    assert torch.equal(actual.view(torch.int32), expected)


@pytest.mark.parametrize("a_format", FLOATS_8)
def test_every_product_of_8_bit_floats_is_exact(a_format):
    for b_format in FLOATS_8:
        (a_codes, a), (b_codes, b) = table(a_format), table(b_format)
        # Significands of 7 bits or fewer multiply exactly in float64, so these are the rational products.
        exact = a[:, None] * b + 0.0
        assert torch.equal(exact.float().double().nan_to_num(), exact.nan_to_num())
        assert_same_bits(matmul(a_codes[:, None], b_codes[None], a_format, b_format), exact)


@pytest.mark.parametrize(("a_format", "b_format"), list(itertools.product(INTEGERS, repeat=2)))
def test_every_product_of_integers_is_exact(a_format, b_format):
    (a_codes, a), (b_codes, b) = table(a_format), table(b_format)
    result = matmul(a_codes[:, None], b_codes[None], a_format, b_format)
    assert result.dtype == torch.int32
    assert torch.equal(result, a.int()[:, None] * b.int())


@pytest.mark.parametrize("name", [*TORCH_TYPES, *(name for name in FLOATS if name not in FLOATS_8)])
def test_every_code_of_other_widths_decodes_to_its_value(name):
    all_codes, values = table(name)
    assert_same_bits(dot(all_codes[:, None], codes([1], "e4m3"), name, "e4m3"), values + 0.0)


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("formats", [("bf16", "bf16"), ("fp16", "fp16"), ("fp16", "bf16"), ("bf16", "hif8")])
def test_sampled_16_bit_products_round_once(formats, saturate):
    generator = torch.Generator().manual_seed(0)
    picks = [torch.randint(len(table(name)[0]), (5000,), generator=generator) for name in formats]
    (a_codes, a), (b_codes, b) = ([x[pick] for x in table(name)] for name, pick in zip(formats, picks, strict=True))
    expected = [to_fp32(rational(x) * rational(y), saturate) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    result = dot(a_codes[:, None], b_codes[:, None], *formats, unit=Unit(saturate=saturate))
    assert_same_bits(result, list(map(float, expected)))


@seeded
@given(
    st.tuples(*[st.sampled_from(["e5m2", "e4m3", "e3m4", "e2m5", "e4m3fn", "e5m2_ieee", "hif8", "fp16", "bf16"])] * 2),
    st.builds(Unit, WIDTHS, st.sampled_from(ORDERS), st.booleans(), accumulator_bits=BITS)
    | st.builds(
        Unit,
        WIDTHS,
        saturate=st.booleans(),
        summation=st.just("aligned"),
        accumulator_bits=BITS,
        window=st.none() | st.integers(4, 31),
        fp11_lanes=st.integers(1, 2),
    )
    | st.builds(Unit, summation=st.just("fixed"), accumulator_bits=st.none() | st.integers(12, 90)),
    st.integers(0, 90),
    st.integers(0, 2**32),
)
def test_sums_follow_their_definitions(formats, unit, length, seed):
    generator, operands = torch.Generator().manual_seed(seed), []
    for all_codes, values in map(table, formats):
        # Inf and NaN are rare, or they would hide the rounding in most sums.
        weights = torch.where(values.isfinite(), 1.0, 0.05)
        picks = torch.multinomial(weights, 4 * length + 1, True, generator=generator)[1:].view(4, length)
        operands.append((all_codes[picks], values[picks].tolist()))
    (a_codes, a), (b_codes, b) = operands
    lanes = 1 if {"hif8", "fp16", "bf16"} & set(formats) else unit.fp11_lanes
    define = {
        "tree": lambda x, y: reference(x, y, lanes, unit),
        "aligned": lambda x, y: aligned_reference(x, y, formats, lanes * unit.width, unit),
        "fixed": lambda x, y: fixed_reference(x, y, formats, unit),
    }[unit.summation]
    expected = [*map(define, a, b)]
    assert_same_bits(dot(a_codes, b_codes, *formats, unit=unit), expected)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        (Unit(4, "pairwise"), 1),  # (L + 1) + (-L + 1), where L + 1 ties to L
        (Unit(4, "halving"), 2),  # (L - L) + (1 + 1)
        (Unit(4, "sequential"), 1),  # ((L + 1) - L) + 1
        (Unit(3, "halving"), 2),  # ((L - L) + 1) + the second lane's 1
    ],
)
def test_order_decides_what_cancellation_leaves(unit, expected):
    a, b = codes([4096, 1, -4096, 1], "e5m2"), codes([4096, 1, 4096, 1], "e5m2")
    assert dot(a, b, "e5m2", "e5m2", unit=unit) == expected


def test_adder_agrees_with_the_processor_on_close_and_distant_terms():
    generator = torch.Generator().manual_seed(0)
    all_codes, values = table("bf16")
    all_codes, values = all_codes.repeat(8), values.float().repeat(8)
    # Biases from the term's near neighbours to 2^128 times larger or smaller, of either sign.
    distance = torch.randint(-(2**30), 2**30, values.shape, generator=generator, dtype=torch.int32)
    distance >>= torch.randint(31, values.shape, generator=generator, dtype=torch.int32)
    biases = (values.view(torch.int32) + distance).view(torch.float32)
    for bias in (biases, -biases):
        result = dot(all_codes[:, None], codes([1], "bf16"), "bf16", "bf16", bias=bias)
        assert_same_bits(result, (values + 0.0) + bias)


def test_fp32_overflow():
    a, b = codes([[2.0**127] * 2, [-(2.0**127)] * 2, [math.inf, 1]], "bf16"), codes([1, 1], "bf16")
    assert dot(a, b, "bf16", "bf16").tolist() == [math.inf, -math.inf, math.inf]
    assert dot(a, b, "bf16", "bf16", unit=Unit(saturate=True)).tolist() == [FP32_MAX, -FP32_MAX, math.inf]
    assert dot(codes([math.inf, -math.inf], "bf16"), b, "bf16", "bf16").isnan()


@pytest.mark.parametrize("sign", [1, -1])
def test_int32_overflow_happens_in_the_accumulator_each_cycle(sign):
    rise, fall, term = 70_016, 64, sign * 255 * 127
    a, b = codes([255] * (rise + fall), "uint8"), codes([sign * 127] * rise + [-sign * 127] * fall, "int8")
    assert dot(a, b, "uint8", "int8").item() == (rise - fall) * term - sign * 2**32
    limit = 2**31 - 1 if sign > 0 else -(2**31)
    assert dot(a, b, "uint8", "int8", unit=Unit(saturate=True)).item() == limit - fall * term


def test_a_narrow_integer_accumulator_wraps_or_stops():
    operands = codes([127, 127, 127, -127], "int8"), codes([127] * 4, "int8"), "int8", "int8"
    assert dot(*operands, unit=Unit(1, accumulator_bits=15)) == 2 * 127**2 - 2**15
    assert dot(*operands, unit=Unit(1, saturate=True, accumulator_bits=15)) == 2**14 - 1


def test_a_tiny_total_breaks_the_tie_of_a_narrow_accumulator():
    a, b = codes([2.0**-100, 0, 1, 2.0**-8], "bf16"), codes([1] * 4, "bf16")
    assert dot(a, b, "bf16", "bf16", unit=Unit(2, accumulator_bits=16)) == 1 + 2.0**-7


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 1, 3, 70), (4, 70, 6)),
        ((0, 5), (5, 3)),
        ((2, 0), (0, 3)),
    ],
)
def test_matmul_follows_torch(a_shape, b_shape):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-127, 128, shape, generator=generator, dtype=torch.int8) for shape in (a_shape, b_shape))
    assert torch.equal(matmul(a, b, "int8", "int8"), a.int() @ b.int())


def test_threads_do_not_change_the_result():
    generator = torch.Generator().manual_seed(0)
    a, b = (ql.encode(torch.randn(shape, generator=generator) ** 5, "e5m2") for shape in ((33, 2000), (2000, 17)))
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(matmul(a, b, "e5m2", "e5m2"))
    finally:
        torch.set_num_threads(before)
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("multiplier", "names"),
    [
        ("INT9", ["int8", "uint8", "int4", integer("int9", 9)]),
        ("FP11", ["e5m2", "e4m3", "e3m4", "e2m5", "e4m3fn", "e5m2_ieee", "e1m6", "e3m2", "e2m1fn"]),
        ("FP19", ["hif8", "e6m1", "e7m0", "FP16", "bf16", minifloat("e2m6", 2, 6), minifloat("e5m2f", 5, 2, "finite")]),
    ],
)
def test_multiplier_follows_from_the_values(multiplier, names):
    assert {multiplier_for(name, name).name for name in names} == {multiplier}


def test_bias_then_scales_then_output_format():
    operands = codes([[3, -5], [100, 7]], "int8"), codes([2, 4], "int8"), "int8", "int8"
    bias, b_scale = torch.tensor([2**24 + 15, -28]), torch.tensor([0.3, 0.7])
    assert dot(*operands, bias=bias).tolist() == [2**24 + 1, 200]
    scaled = np.float32([2**24, 200]) * (np.float32(0.1) * b_scale.numpy())
    options = {"bias": bias, "a_scale": 0.1, "b_scale": b_scale}
    assert_same_bits(dot(*operands, **options), scaled)
    as_e4m3 = dot(*operands, **options, out_format="e4m3", out_scale=2.0)
    assert ql.decode(as_e4m3, "e4m3").tolist() == [240, 7]
    assert dot(*operands, **options, out_format="fp16").view(torch.float16).tolist() == [65504, 14]
    assert dot(codes([math.nan], "bf16"), codes([1], "bf16"), "bf16", "bf16", out_format="bf16").item() == 0x7FFF


ONES = torch.ones(2, 3, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dot(ONES, ONES, "int8", "e4m3"), "INT by FP.*8-bit multiplier"),
        (lambda: dot(ONES, ONES, "mxfp8", "e4m3"), "scale per block"),
        (lambda: dot(ONES, ONES, "bfp16", "e4m3"), "Did you mean"),
        (lambda: dot(ONES, ONES, integer("int10", 10), "int8"), "int10 has values that INT9"),
        (lambda: dot(ONES.float(), ONES, "e4m3", "e4m3"), "integer tensor, not torch.float32"),
        (lambda: matmul([1], ONES, "e4m3", "e4m3"), "integer tensor, not list"),
        (lambda: dot(ONES[0, 0], ONES, "e4m3", "e4m3"), "axis to reduce"),
        (lambda: dot(ONES, ONES, "fp16", "e4m3"), "16 bits"),
        (lambda: dot(ONES, ONES * 0x7F, "e4m3", "e4m3"), "e4m3 does not use the code 0x7f"),
        (lambda: dot(ONES * 16, ONES, "int4", "int4"), "int4 does not use the code 0x10"),
        (lambda: dot(-ONES.long(), ONES, "int8", "int8"), "int8 does not use the code -0x1"),
        (lambda: dot(ONES, ONES[:, :1], "e4m3", "e4m3"), "differ in length: 3 and 1"),
        (lambda: dot(ONES, ONES.repeat(2, 1), "e4m3", "e4m3"), "do not broadcast"),
        (lambda: dot(ONES, ONES, "int8", "int8", bias=0.5), "whole numbers"),
        (lambda: dot(ONES, ONES, "int8", "int8", bias=2**31), "whole numbers"),
        (lambda: dot(ONES, ONES, "int8", "int8", bias=torch.ones(3)), "bias of shape"),
        (lambda: dot(ONES, ONES, "int8", "int8", a_scale=-1.0), "positive and finite"),
        (lambda: dot(ONES, ONES, "int8", "int8", a_scale=1e30, b_scale=1e30), "positive and finite"),
        (lambda: dot(ONES, ONES, "int8", "int8", b_scale=torch.ones(3)), "scale of shape"),
        (lambda: dot(ONES, ONES, "int8", "int8", out_scale=2.0), "needs an out_format"),
        (lambda: dot(ONES, ONES, "int8", "int8", unit=16), "mac.Unit"),
        (lambda: Unit(width=0), "width"),
        (lambda: Unit(order="pairwize"), "Did you mean pairwise"),
        (lambda: Unit(window=14), "needs summation=aligned"),
        (lambda: Unit(accumulator_bits=48), "from 12 to 32"),
        (lambda: Unit(order="halving", summation="aligned"), "needs summation=tree"),
        (lambda: Unit(saturate=True, summation="fixed"), "wraps"),
        (lambda: dot(ONES, ONES, "nf4", "nf4"), "nf4 has values that FP19"),
        (lambda: Unit(saturate="wrap"), "True or False"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
