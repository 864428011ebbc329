"""Floats with FP32's sign and exponent, and a mantissa of any width: taking them apart, rounding and adding."""

from collections.abc import Sequence
from typing import NamedTuple

from amaranth import Cat, Const, Mux

from .circuit import Bits, Circuit, when

BIAS = 127
_GUARD_BITS = 3


class Rounding(NamedTuple):
    mantissa_bits: int
    saturate: bool
    may_underflow: bool  # if not, the logic for subnormals is left out


class Unpacked(NamedTuple):
    sign: Bits
    field: Bits  # the biased exponent, which is 1 for a subnormal
    significand: Bits
    flags: Bits  # +Inf and -Inf. NaN sets both


def flags_of(sign: Bits, is_infinite: Bits, is_nan: Bits) -> Bits:
    return Cat(is_nan | is_infinite & ~sign, is_nan | is_infinite & sign)


def unpack(circuit: Circuit, number: Bits) -> Unpacked:
    mantissa, field, sign = number[:-9], number[-9:-1], number[-1]
    flags = circuit.wire("flags", flags_of(sign, field.all(), field.all() & mantissa.any()))
    return Unpacked(sign, Cat(field[0] | ~field.any(), field[1:]), Cat(mantissa, field.any()), flags)


def with_flags(number: Bits, flags: Bits) -> Bits:
    special = Cat(Const(0, len(number) - 10), flags.all(), Const(0xFF, 8), flags == 0b10)
    return Mux(flags.any(), special, number)


def shifted_down(circuit: Circuit, value: Bits, amount: Bits, sticky: bool = False) -> Bits:
    """With `sticky`, the last bit says whether anything was lost."""
    stages = min(len(amount), (len(value) - 1).bit_length())
    is_gone = amount[stages:].any()
    for stage in reversed(range(stages)):
        step = 1 << stage
        moved = Cat(value[: step + 1].any(), value[step + 1 :]) if sticky else value[step:]
        value = circuit.wire("shifted", Mux(amount[stage], moved, value))
    return circuit.wire("shifted", Mux(is_gone, value.any() if sticky else 0, value))


def _leading_zeros(circuit: Circuit, bits: Sequence[Bits]) -> tuple[Bits, Bits]:
    """Their number, and whether any bit is set. There are a power of two bits, the highest first."""
    if len(bits) == 1:
        return Const(0, 0), bits[0]
    half = len(bits) // 2
    (high, has_high), (low, has_low) = _leading_zeros(circuit, bits[:half]), _leading_zeros(circuit, bits[half:])
    return circuit.wire("zeros", Cat(Mux(has_high, high, low), ~has_high)), circuit.wire("any", has_high | has_low)


def rounded(circuit: Circuit, sign: Bits, magnitude: Bits, field: Bits, rounding: Rounding) -> Bits:
    """To nearest, with ties to even. `field` is that of the magnitude's top bit, and may be out of range."""
    kept, count = rounding.mantissa_bits, len(magnitude)
    magnitude = Cat(Const(0, max(kept + _GUARD_BITS - count, 0)), magnitude)
    stops = [magnitude[-1 - place] for place in range(count)]
    if rounding.may_underflow:
        if field.shape().signed:
            is_low = circuit.wire("is_low", field < 1)
            magnitude = shifted_down(circuit, magnitude, when(is_low, (1 - field).as_unsigned()), sticky=True)
            field = circuit.wire("field", Mux(is_low, 1, field.as_unsigned()))
        stops = [magnitude[-1 - place] | (field == place + 1) for place in range(count)]
    zeros, _ = _leading_zeros(circuit, stops + [Const(1, 1)] * ((1 << (count - 1).bit_length()) - count))
    normal = circuit.wire("normal", magnitude << zeros, len(magnitude))
    mantissa, half, rest = normal[-1 - kept : -1], normal[-2 - kept], normal[: -2 - kept].any()
    own_field = when(normal[-1], (field - zeros)[:9])
    result = circuit.wire("rounded", Cat(mantissa, own_field) + (half & (rest | mantissa[0])))
    result = Mux(result[kept:] >= 0xFF, (0xFF << kept) - rounding.saturate, result[: kept + 8])
    return circuit.wire("number", Cat(result, sign & result.any()))


def add(circuit: Circuit, rounding: Rounding, x: Bits, y: Bits) -> dict[str, Bits]:
    """Of two FP32 numbers."""
    is_swapped = circuit.wire("is_swapped", y[:-1] > x[:-1])
    large = unpack(circuit, circuit.wire("large", Mux(is_swapped, y, x)))
    small = unpack(circuit, circuit.wire("small", Mux(is_swapped, x, y)))
    guard, gap = Const(0, _GUARD_BITS), circuit.wire("gap", large.field - small.field, 8)
    addend, subtracts = shifted_down(circuit, Cat(guard, small.significand), gap, sticky=True), x[-1] ^ y[-1]
    width = len(addend) + 1
    exact = Cat(guard, large.significand) + (addend ^ subtracts.replicate(width)) + subtracts
    number = rounded(circuit, large.sign, circuit.wire("exact", exact, width), large.field + 1, rounding)
    return {"z": with_flags(number, large.flags | small.flags)}
