"""The multipliers, adders and accumulator, in integer arithmetic on bit patterns.

They share this file with their loops because Numba's disk cache only notices changes to a loop's own file.
"""

from typing import NamedTuple

import numpy as np
from numba import prange
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import register_jitable

from ..codecs.cpu.compiling import jit

_SIGN, _MAGNITUDE, _INFINITY, _NAN = -(1 << 31), (1 << 31) - 1, 0x7F800000, 0x7FC00000
_TILE = 64  # cycles computed side by side, which lets the compiler use vector instructions
_inlined = register_jitable(forceinline=True)


class Mode(NamedTuple):
    is_integer: bool
    exponent_bits: int
    mantissa_bits: int
    saturate: bool


@_inlined
def _unpack(magnitude: int, exponent_bits: int, mantissa_bits: int) -> tuple[int, int]:
    """A finite float as significand * 2^exponent."""
    field = max(magnitude >> mantissa_bits, 1)
    bias = (1 << (exponent_bits - 1)) - 1
    return magnitude - ((field - 1) << mantissa_bits), field - bias - mantissa_bits


@_inlined
def _round_to_fp32(significand: int, exponent: int, saturate: bool) -> int:
    """The FP32 bits nearest to significand * 2^exponent, with ties to even."""
    length = 64 - leading_zeros(significand)
    aligned, field = significand << (62 - length), exponent + length + 126
    # 24 of the 62 bits stay, or fewer in a subnormal.
    dropped = min(38 + max(1 - field, 0), 63)
    kept = (aligned + (1 << (dropped - 1)) - 1 + ((aligned >> dropped) & 1)) >> dropped
    magnitude = (max(field - 1, 0) << 23) + kept if significand else 0
    return min(magnitude, _INFINITY - saturate)


@_inlined
def _multiply_floats(a: int, b: int, mode: Mode) -> int:
    sign_bit = 1 << (mode.exponent_bits + mode.mantissa_bits)
    infinity = sign_bit - (1 << mode.mantissa_bits)
    sign = _SIGN if (a ^ b) & sign_bit else 0
    a, b = a & (sign_bit - 1), b & (sign_bit - 1)
    a_significand, a_exponent = _unpack(a, mode.exponent_bits, mode.mantissa_bits)
    b_significand, b_exponent = _unpack(b, mode.exponent_bits, mode.mantissa_bits)
    product = sign | _round_to_fp32(a_significand * b_significand, a_exponent + b_exponent, mode.saturate)
    special = _NAN if (max(a, b) > infinity) | (min(a, b) == 0) else sign | _INFINITY
    return product if max(a, b) < infinity else special


@_inlined
def _add_floats(x: int, y: int, saturate: bool) -> int:
    large, small = max(x & _MAGNITUDE, y & _MAGNITUDE), min(x & _MAGNITUDE, y & _MAGNITUDE)
    sign, subtracts = (x if x & _MAGNITUDE == large else y) & _SIGN, (x ^ y) < 0
    large_significand, exponent = _unpack(large, 8, 23)
    small_significand, small_exponent = _unpack(small, 8, 23)
    # No sticky bit is needed: a term that loses bits past 32 guard bits is too small to change the rounding.
    addend = (small_significand << 32) >> min(exponent - small_exponent, 63)
    significand = (large_significand << 32) + (-addend if subtracts else addend)
    total = (sign if significand else x & y & _SIGN) | _round_to_fp32(significand, exponent - 32, saturate)
    special = _NAN if (large > _INFINITY) | (subtracts & (small == _INFINITY)) else sign | _INFINITY
    return total if large < _INFINITY else special


@_inlined
def _add(x: int, y: int, mode: Mode) -> int:
    """An integer sum that does not saturate wraps when it is stored in 32 bits."""
    if mode.is_integer:
        return min(max(x + y, _SIGN), _MAGNITUDE) if mode.saturate else x + y
    return _add_floats(x, y, mode.saturate)


@jit()
def add_into(totals: np.ndarray, terms: np.ndarray, mode: Mode) -> None:
    for i in range(len(totals)):
        totals[i] = _add(totals[i], terms[i], mode)


@jit()
def _multiply_into(products: np.ndarray, factors: np.ndarray, mode: Mode) -> None:
    for i in range(len(products)):
        products[i] = products[i] * factors[i] if mode.is_integer else _multiply_floats(products[i], factors[i], mode)


@jit(error_model="numpy")
def accumulate(
    a: np.ndarray, b: np.ndarray, rows: np.ndarray, totals: np.ndarray, adders: np.ndarray, mode: Mode
) -> None:
    """Add the dot product of a[rows[i, 0]] and b[rows[i, 1]] to totals[i].

    `a` and `b` hold multiplier words by (row, cycle, position). Each of `adders`, in turn, adds the term at its
    second position to the one at its first, which leaves a cycle's sum at position 0.
    """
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
            add_into(terms[adders[adder, 0]], terms[adders[adder, 1]], mode)
        for slot in range(count):
            totals[owners[slot]] = _add(totals[owners[slot]], terms[0, slot], mode)


@jit(parallel=True)
def accumulate_in_parallel(
    a: np.ndarray, b: np.ndarray, rows: np.ndarray, totals: np.ndarray, adders: np.ndarray, mode: Mode, threads: int
) -> None:
    share = len(totals) // threads + 1
    for part in prange(threads):
        start = np.int64(part) * share
        accumulate(a, b, rows[start : start + share], totals[start : start + share], adders, mode)
