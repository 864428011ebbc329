"""The multipliers, adders and accumulator, in integer arithmetic on bit patterns.

They share this file with their loops because Numba's disk cache only notices changes to a loop's own file.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import register_jitable

from ..codecs.cpu.compiling import jit

_SIGN, _MAGNITUDE, _INFINITY, _NAN = -(1 << 31), (1 << 31) - 1, 0x7F800000, 0x7FC00000
_TILE = 64  # cycles computed side by side, which lets the compiler use vector instructions
_inlined = register_jitable(forceinline=True)


# An aligned sum's word has a signed significand with ten bits after the point, above 16 bits of exponent.
NO_EXPONENT, SPECIAL_EXPONENT = -1024, 4096  # of zero, and of Inf and NaN, whose significand is ±1 and 0


class Mode(NamedTuple):
    """Of the multiplier, and then of the accumulator."""

    exponent_bits: int
    mantissa_bits: int
    saturate: bool
    kept_bits: int  # of a float's mantissa, or all of an integer
    window: int


@_inlined
def _unpack(magnitude: int, exponent_bits: int, mantissa_bits: int) -> tuple[int, int]:
    """A finite float as significand * 2^exponent."""
    field = max(magnitude >> mantissa_bits, 1)
    bias = (1 << (exponent_bits - 1)) - 1
    return magnitude - ((field - 1) << mantissa_bits), field - bias - mantissa_bits


@_inlined
def _round(significand: int, exponent: int, saturate: bool, mantissa_bits: int = 23) -> int:
    """The FP32 bits of the number with such a mantissa that is nearest to significand * 2^exponent. Ties go to even."""
    length, spare = 64 - leading_zeros(significand), 23 - mantissa_bits
    aligned, field = significand << (62 - length), exponent + length + 126
    # Of the 62 bits, the hidden one and the mantissa stay, or fewer in a subnormal.
    dropped = min(38 + spare + max(1 - field, 0), 63)
    kept = (aligned + (1 << (dropped - 1)) - 1 + ((aligned >> dropped) & 1)) >> dropped
    magnitude = (max(field - 1, 0) << 23) + (kept << spare) if significand else 0
    return min(magnitude, _INFINITY - (saturate << spare))


@_inlined
def _multiply_floats(a: int, b: int, mode: Mode) -> int:
    sign_bit = 1 << (mode.exponent_bits + mode.mantissa_bits)
    infinity = sign_bit - (1 << mode.mantissa_bits)
    sign = _SIGN if (a ^ b) & sign_bit else 0
    a, b = a & (sign_bit - 1), b & (sign_bit - 1)
    a_significand, a_exponent = _unpack(a, mode.exponent_bits, mode.mantissa_bits)
    b_significand, b_exponent = _unpack(b, mode.exponent_bits, mode.mantissa_bits)
    product = sign | _round(a_significand * b_significand, a_exponent + b_exponent, mode.saturate)
    special = _NAN if (max(a, b) > infinity) | (min(a, b) == 0) else sign | _INFINITY
    return product if max(a, b) < infinity else special


@_inlined
def _add_floats(x: int, y: int, saturate: bool, mantissa_bits: int = 23) -> int:
    """A sum that comes to zero is +0."""
    large, small = max(x & _MAGNITUDE, y & _MAGNITUDE), min(x & _MAGNITUDE, y & _MAGNITUDE)
    sign, subtracts = (x if x & _MAGNITUDE == large else y) & _SIGN, (x ^ y) < 0
    large_significand, exponent = _unpack(large, 8, 23)
    small_significand, small_exponent = _unpack(small, 8, 23)
    gap = min(exponent - small_exponent, 63)
    addend = (small_significand << 32) >> gap
    addend |= (addend << gap) != (small_significand << 32)  # what is lost can still break a tie
    significand = (large_significand << 32) + (-addend if subtracts else addend)
    magnitude = _round(significand, exponent - 32, saturate, mantissa_bits)
    total = sign | magnitude if magnitude else 0
    special = _NAN if (large > _INFINITY) | (subtracts & (small == _INFINITY)) else sign | _INFINITY
    return total if large < _INFINITY else special


@_inlined
def _add_integers(x: int, y: int, saturate: bool, bits: int) -> int:
    half = 1 << (bits - 1)
    return min(max(x + y, -half), half - 1) if saturate else ((x + y + half) & (2 * half - 1)) - half


@jit()
def add_into(totals: np.ndarray, terms: np.ndarray, is_integer: bool, saturate: bool) -> None:
    """In INT32 or FP32."""
    for i in range(len(totals)):
        x, y = totals[i], terms[i]
        totals[i] = _add_integers(x, y, saturate, 32) if is_integer else _add_floats(x, y, saturate)


@jit()
def _multiply_into(products: np.ndarray, factors: np.ndarray, mode: Mode) -> None:
    for i in range(len(products)):
        products[i] = _multiply_floats(products[i], factors[i], mode)


# Each of the next three puts the dot product of a[rows[i, 0]] and b[rows[i, 1]] in totals[i], which starts at 0.
# `a` and `b` hold words by (row, cycle, position).


@jit(nogil=True)
def sum_integers(a: np.ndarray, b: np.ndarray, rows: np.ndarray, totals: np.ndarray, mode: Mode) -> None:
    for i in range(len(totals)):
        for cycle in range(a.shape[1]):
            x, y, of_cycle = a[rows[i, 0], cycle], b[rows[i, 1], cycle], np.int32(0)
            for position in range(len(x)):
                of_cycle = np.int32(of_cycle + x[position] * y[position])
            totals[i] = _add_integers(totals[i], of_cycle, mode.saturate, mode.kept_bits)


@jit(nogil=True, error_model="numpy")
def sum_in_tree(
    a: np.ndarray, b: np.ndarray, rows: np.ndarray, totals: np.ndarray, mode: Mode, adders: np.ndarray
) -> None:
    """Each of `adders`, in turn, adds the term at its second position to the one at its first."""
    _, cycles, positions = a.shape
    terms, factors = np.zeros((positions, _TILE), np.int32), np.zeros((positions, _TILE), np.int32)
    owners = np.empty(_TILE, np.int64)
    for start in range(0, len(totals) * cycles, _TILE):
        count = min(_TILE, len(totals) * cycles - start)
        for slot in range(count):
            owners[slot], cycle = divmod(start + slot, cycles)
            a_row, b_row = rows[owners[slot], 0], rows[owners[slot], 1]
            for position in range(positions):
                terms[position, slot], factors[position, slot] = a[a_row, cycle, position], b[b_row, cycle, position]
        _multiply_into(terms.ravel(), factors.ravel(), mode)
        for adder in range(len(adders)):
            add_into(terms[adders[adder, 0]], terms[adders[adder, 1]], False, mode.saturate)
        for slot in range(count):
            totals[owners[slot]] = _add_floats(totals[owners[slot]], terms[0, slot], mode.saturate, mode.kept_bits)


@jit(nogil=True, _nrt=False)  # counting references to each row would take longer than its sum
def sum_aligned(a: np.ndarray, b: np.ndarray, rows: np.ndarray, totals: np.ndarray, mode: Mode) -> None:
    for start in range(0, len(totals), _TILE):
        for cycle in range(a.shape[1]):
            for i in range(start, min(start + _TILE, len(totals))):
                totals[i] = _aligned_cycle(a[rows[i, 0], cycle], b[rows[i, 1], cycle], totals[i], mode)


@_inlined
def _aligned_cycle(a: np.ndarray, b: np.ndarray, total: int, mode: Mode) -> int:
    """Every term is first put where 2^30 stands for 2^(its exponent + 1), and shifted down from there."""
    significand, exponent = _unpack(total & _MAGNITUDE, 8, 23)
    exponent = exponent + 23 if significand else NO_EXPONENT
    top = np.int32(exponent)
    for position in range(len(a)):
        top = max(top, np.int32(np.int16(a[position] + b[position])))
    if top > SPECIAL_EXPONENT // 2 or (total & _MAGNITUDE) >= _INFINITY:
        return _special_cycle(a, b, total)
    lowest = np.int32(top + 31 - mode.window)
    exact = (significand << 6) >> min(lowest - exponent, 31)
    exact = -exact if total < 0 else exact
    high, low = np.int32(0), np.int32(0)  # two halves in 32 bits vectorise better than a sum in 64
    for position in range(len(a)):
        product = np.int32((a[position] >> 16) * (b[position] >> 16))
        gap = min(np.int32(lowest - np.int16(a[position] + b[position])), np.int32(31)) & 31
        term = np.uint32(np.int32(abs(product)) << 9) >> gap
        term = np.int32(-term if product < 0 else term)
        high, low = np.int32(high + (term >> 16)), np.int32(low + (term & 0xFFFF))
    exact += (high << 16) + low
    magnitude = _round(abs(exact), top + 2 - mode.window, mode.saturate, mode.kept_bits)
    return magnitude | (_SIGN if exact < 0 and magnitude else 0)


@register_jitable
def _special_cycle(a: np.ndarray, b: np.ndarray, total: int) -> int:
    """Beside Inf or NaN, no finite term counts."""
    total = total if (total & _MAGNITUDE) >= _INFINITY else 0
    for position in range(len(a)):
        if np.int16(a[position] + b[position]) > SPECIAL_EXPONENT // 2:
            product = (a[position] >> 16) * (b[position] >> 16)
            total = _add_floats(total, _INFINITY | (_SIGN if product < 0 else 0) if product else _NAN, False)
    return total
