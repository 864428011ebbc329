"""From a code to its sign, exponent and significand. A decoder follows from its format's table of values alone."""

import math
from collections.abc import Sequence
from functools import cache
from operator import or_
from typing import NamedTuple

import numpy as np
from amaranth import Cat, Const, Mux

from ...formats import Format
from ..operands import exponent_of, fixed_point
from .circuit import Bits, Circuit, balanced, when

_ANY = -1  # in a truth table
FIELDS = ("sign", "exponent", "significand", "nonzero", "infinite", "nan")


class Layout(NamedTuple):
    """How a lane holds a float: significand * 2^(exponent - bias - fraction_bits). No exponent is 0."""

    bias: int
    fraction_bits: int
    in_steps: bool  # for a fixed-point sum, where it is significand * 2^(exponent - 1) of its format's own steps


@cache
def _fraction_bits(format: Format) -> int:
    significands = (math.ldexp(value, -exponent_of(value, format)) for value in format.finite_values)
    return max(own.as_integer_ratio()[1] for own in significands).bit_length() - 1


def layout_of(formats: Sequence[Format], in_steps: bool) -> Layout:
    floats = [format for format in formats if not format.is_integer]
    least = min((exponent_of(0, format) for format in floats), default=0)
    return Layout(1 - least, max(map(_fraction_bits, floats), default=0), in_steps)


def _fields(value: float | None, format: Format, layout: Layout) -> tuple[float, ...]:
    """In the order of FIELDS. NaN stands for one that does not matter."""
    if value is None:
        return (math.nan,) * len(FIELDS)
    if format.is_integer:
        return 0, layout.in_steps, value, 0, 0, 0
    if not math.isfinite(value):
        sign = value < 0 if math.isinf(value) else math.nan
        return sign, math.nan, 0 if layout.in_steps else math.nan, 1, math.isinf(value), math.isnan(value)
    if layout.in_steps:
        steps = int(abs(value) / fixed_point(format))
        shift = max(steps.bit_length() - 1 - _fraction_bits(format), 0)
        exponent, significand = shift + 1, float(steps >> shift)
    else:
        own = exponent_of(value, format)
        exponent, significand = own + layout.bias, math.ldexp(abs(value), layout.fraction_bits - own)
    return (value < 0, exponent, significand, 1, 0, 0) if value else (math.nan, math.nan, 0, 0, 0, 0)


@cache
def table_of(format: Format, layout: Layout) -> np.ndarray:
    """By field, then by code."""
    values = [*format.code_values, *[None] * (2**format.bits - len(format.code_values))]
    return np.array([_fields(value, format, layout) for value in values], float).T


def _decision(circuit: Circuit, code: Bits, truth: np.ndarray, known: dict[bytes, Bits]) -> Bits:
    """A decision diagram from the top bit down: wires for a plain field, and multiplexers behind a prefix."""
    if not (truth == 0).any() or not (truth == 1).any():
        return Const(int((truth == 1).any()), 1)
    low, high = np.split(truth, 2)
    if ((low == high) | (low == _ANY) | (high == _ANY)).all():
        return _decision(circuit, code, np.maximum(low, high), known)
    if (key := truth.tobytes()) not in known:
        halves = (_decision(circuit, code, half, known) for half in (high, low))
        known[key] = circuit.wire("node", Mux(code[len(low).bit_length() - 1], *halves))
    return known[key]


def _field(circuit: Circuit, code: Bits, values: np.ndarray, known: dict[bytes, Bits]) -> Bits:
    whole = np.nan_to_num(values).astype(np.int64)
    is_signed = whole.min() < 0
    width = max(int(max(whole.max(), ~whole.min())).bit_length() + is_signed, 1)
    truths = (np.where(np.isnan(values), _ANY, whole >> bit & 1).astype(np.int8) for bit in range(width))
    bits = Cat(*(_decision(circuit, code, truth, known) for truth in truths))
    return bits.as_signed() if is_signed else bits


def decode(circuit: Circuit, formats: Sequence[Format], layout: Layout, chosen: Bits, **codes: Bits) -> dict[str, Bits]:
    """`chosen` has a bit for each format, and with none set the operand is zero. `codes` are code8 and code16."""
    by_format = []
    for format, is_chosen in zip(formats, chosen, strict=True):
        code, known = codes["code8" if format.bits <= 8 else "code16"], dict[bytes, Bits]()
        by_format.append([when(is_chosen, _field(circuit, code, own, known)) for own in table_of(format, layout)])
    return {name: balanced(own, or_) for name, own in zip(FIELDS, zip(*by_format, strict=True), strict=True)}
