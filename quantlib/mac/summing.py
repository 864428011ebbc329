"""Take rows of codes through the multipliers and the adders, up to the accumulator's last value."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..formats import Format
from . import arithmetic
from .operands import check_codes, exponent_of, fixed_point, indices_of, multiplier_for, operand_format, words_of
from .unit import Unit

_PRODUCTS_PER_THREAD = 1 << 20


class Accumulators(NamedTuple):
    values: np.ndarray  # int32, float32, or a fixed-point sum's whole number of steps
    bits: int
    step: float = 0.0  # of a fixed-point sum
    specials: Any = None  # of a fixed-point sum: Inf or NaN where that is the result, and otherwise finite

    def widened(self) -> np.ndarray:
        """As int32 or float32. Only a fixed-point sum is rounded for that."""
        if not self.step:
            return self.values
        with np.errstate(over="ignore"):
            rounded = (np.vectorize(_to_odd, [float])(self.values) * self.step).astype(np.float32) + 0  # no -0
        specials = np.where(np.isnan(self.specials), np.nan, self.specials)  # one NaN on every processor
        return np.array(np.where(np.isfinite(specials), rounded, specials), np.float32)

    def registers(self) -> np.ndarray:
        """As hardware holds them, in Python's integers. Above a fixed-point sum are flags for +Inf and -Inf."""
        if self.values.dtype == np.float32:
            return (self.values.view(np.uint32) >> (32 - self.bits)).astype(object)
        own = self.values.astype(object) % (1 << self.bits)
        if not self.step:
            return own
        flags = ~(self.specials < math.inf) + 2 * ~(self.specials > -math.inf)  # NaN sets both
        return flags.astype(object) << self.bits | own


def _to_odd(whole: int) -> float:
    """As a float64 that rounds to the same float32."""
    dropped = max(int(whole).bit_length() - 53, 0)
    return math.ldexp(int(whole) >> dropped | bool(int(whole) % (1 << dropped)), dropped)


def accumulate(
    a_codes: Tensor, b_codes: Tensor, a_format: str | Format, b_format: str | Format, unit: Unit
) -> Accumulators:
    formats = operand_format(a_format), operand_format(b_format)
    multiplier = multiplier_for(*formats)
    check_codes(a_codes, b_codes)
    if not isinstance(unit, Unit):
        raise ValueError(f"unit must be a mac.Unit, not {unit!r}.")
    a, b = map(indices_of, (a_codes, b_codes), formats)
    length, bits, rows = a.shape[-1], unit.bits_for(*formats), _row_pairs(a, b)
    if unit.summation == "fixed" and not multiplier.is_integer:
        return _in_fixed_point(a, b, *formats, bits)
    totals = np.zeros(rows.shape[:-1], np.int32)
    result = Accumulators(totals if multiplier.is_integer else totals.view(np.float32), bits)
    if totals.size == 0 or length == 0:
        return result
    # Idle multipliers give 0, which changes no sum, so those that are never used are left out.
    cycles, positions = unit.cycles(multiplier, length), min(unit.products_per_cycle(multiplier), length)
    kept_bits = bits if multiplier.is_integer else unit.mantissa_bits
    mode = arithmetic.Mode(
        multiplier.exponent_bits, multiplier.mantissa_bits, unit.saturate, kept_bits, unit.window_bits
    )
    tables, idle, options = [words_of(own, multiplier) for own in formats], 0, list[Any]([mode])
    if multiplier.is_integer:
        loop = arithmetic.sum_integers
    elif unit.summation == "aligned":
        loop, tables, idle = arithmetic.sum_aligned, [*map(_aligned_words, formats)], _aligned_word(0, formats[0])
    else:
        loop, lanes = arithmetic.sum_in_tree, unit.products_per_cycle(multiplier) // unit.width
        adders = [adder for adder in unit.tree(lanes) if adder[1] < positions]
        options.append(np.array(adders, np.int64).reshape(-1, 2))

    def by_cycle(indices: np.ndarray, table: np.ndarray) -> np.ndarray:
        words = np.full((indices.size // length, cycles * positions), idle, np.int32)
        words[:, :length] = table[indices.reshape(-1, length)]
        return words.reshape(-1, cycles, positions)

    a, b = map(by_cycle, (a, b), tables)
    threads = min(torch.get_num_threads(), totals.size * length // _PRODUCTS_PER_THREAD + 1)
    shares = np.array_split(rows.reshape(-1, 2), threads), np.array_split(totals.reshape(-1), threads)
    with ThreadPoolExecutor(threads) as pool:
        list((pool.map if threads > 1 else map)(lambda *share: loop(a, b, *share, *options), *shares))
    return result


def _row_pairs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each result, the numbers of the two rows that make it."""
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"The reduced axes differ in length: {a.shape[-1]} and {b.shape[-1]}.")
    numbers = [np.arange(math.prod(x.shape[:-1]), dtype=np.uint32).reshape(x.shape[:-1]) for x in (a, b)]
    try:
        return np.ascontiguousarray(np.stack(np.broadcast_arrays(*numbers), -1))
    except ValueError:
        raise ValueError(f"The leading axes {a.shape[:-1]} and {b.shape[:-1]} do not broadcast.") from None


def _aligned_word(value: float, format: Format) -> int:
    if not math.isfinite(value):
        significand, exponent = (value > 0) - (value < 0), arithmetic.SPECIAL_EXPONENT
    else:
        exponent = exponent_of(value, format) if value else arithmetic.NO_EXPONENT
        significand = int(math.ldexp(value, 10 - exponent))
    return significand << 16 | exponent & 0xFFFF


@cache
def _aligned_words(format: Format) -> np.ndarray:
    return np.array([_aligned_word(value or 0, format) for value in format.code_values], np.int32)


@cache
def _steps_and_signs(format: Format, fits_int64: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each code's value in steps, and its sign or else its Inf or NaN."""
    values = np.array([value or 0.0 for value in format.code_values])
    steps = np.array([int(value) for value in np.where(np.isfinite(values), values, 0) / fixed_point(format)], object)
    signs = np.where(np.isfinite(values), np.sign(values), values)
    return (steps % 2**64).astype(np.uint64) if fits_int64 else steps, signs


def _in_fixed_point(a: np.ndarray, b: np.ndarray, a_format: Format, b_format: Format, bits: int) -> Accumulators:
    """Wrapping does not depend on the order, and at 64 bits or fewer a processor's own does no harm."""
    (a_steps, a_signs), (b_steps, b_signs) = (_steps_and_signs(own, bits <= 64) for own in (a_format, b_format))
    with np.errstate(invalid="ignore", over="ignore"):
        sums, specials = np.vecdot(a_steps[a], b_steps[b]), np.vecdot(a_signs[a], b_signs[b])
    half = 1 << (bits - 1)
    wrapped = np.array((np.array(sums).astype(object) + half) % (2 * half) - half, object)
    return Accumulators(wrapped, bits, fixed_point(a_format) * fixed_point(b_format), np.array(specials))
