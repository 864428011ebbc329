"""The decode stage: which multiplier holds a format, and the word that each code becomes there."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import unknown
from ..formats import FORMAT_NAMES, Format, get_format, is_format_file, minifloat

# The 16-bit operands: exponent bits, mantissa bits, and the torch type with the same bits.
WIDE_FORMATS = {"fp16": (5, 10, torch.float16), "bf16": (8, 7, torch.bfloat16)}
_CODE_TYPES = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64)


class Multiplier(NamedTuple):
    """The float ones are laid out as in IEEE 754, with subnormals, Inf and NaN."""

    name: str
    lanes: int
    exponent_bits: int
    mantissa_bits: int

    @property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0


INT9, FP11, FP19 = Multiplier("INT9", 2, 0, 8), Multiplier("FP11", 2, 5, 5), Multiplier("FP19", 1, 8, 10)


@cache
def _wide_format(name: str) -> Format:
    return minifloat(name, *WIDE_FORMATS[name][:2], "ieee")


def operand_format(format: str | Format) -> Format:
    """Like `get_format`, with fp16 and bf16 and without the block formats."""
    if not isinstance(format, Format):
        name, names = str(format).lower(), (*WIDE_FORMATS, *FORMAT_NAMES)
        if name not in names and not is_format_file(name):
            raise unknown("format", format, names)
        format = _wide_format(name) if name in WIDE_FORMATS else get_format(format)
    if format.block:
        raise ValueError(f"{format.name} has a scale per block, but the unit scales only the finished sum.")
    return format


@cache
def fixed_point(format: Format) -> float:
    """The largest power of two of which every value is a multiple."""
    ratios = (value.as_integer_ratio() for value in format.finite_values if value)
    return min((numerator & -numerator) / denominator for numerator, denominator in ratios)


def exponent_of(value: float, format: Format) -> int:
    """As the format holds it: a subnormal has the exponent of the smallest normal."""
    return math.frexp(max(abs(value), format.min_step * 2**format.mantissa_bits))[1] - 1


def _word(value: float, multiplier: Multiplier) -> int | None:
    """The multiplier's bits for a value (sign-extended in INT9), or None if it cannot hold the value exactly."""
    _, _, exponent_bits, mantissa_bits = multiplier
    if multiplier.is_integer:
        return int(value) if value % 1 == 0 and -(2**mantissa_bits) <= value < 2**mantissa_bits else None
    bias, infinity = 2 ** (exponent_bits - 1) - 1, (2**exponent_bits - 1) << mantissa_bits
    sign = (math.copysign(1, value) < 0) << (exponent_bits + mantissa_bits)
    if not math.isfinite(value):
        return sign | infinity | math.isnan(value)
    exponent = max(math.frexp(value)[1] - 1 + bias, 1) if value else 1
    significand = math.ldexp(abs(value), mantissa_bits + bias - exponent)
    # A normal number's hidden bit carries into the exponent field.
    magnitude = ((exponent - 1) << mantissa_bits) + int(significand)
    return sign | magnitude if significand.is_integer() and magnitude < infinity else None


@cache
def _word_table(format: Format, multiplier: Multiplier) -> np.ndarray | None:
    words = [0 if value is None else _word(value, multiplier) for value in format.code_values]
    return None if None in words else np.array(words, np.int32)


def multiplier_for(a_format: str | Format, b_format: str | Format) -> Multiplier:
    """The narrowest multiplier that holds every value of both formats exactly."""
    a, b = operand_format(a_format), operand_format(b_format)
    if a.is_integer != b.is_integer:
        raise ValueError(
            f"The unit cannot multiply INT by FP ({a.name} by {b.name}): "
            "that needs an 8-bit multiplier and an exponent adder together, and costs more than either alone."
        )
    for multiplier in (INT9,) if a.is_integer else (FP11, FP19):
        if not (misfits := [format.name for format in (a, b) if _word_table(format, multiplier) is None]):
            return multiplier
    raise ValueError(f"{misfits[0]} has values that {multiplier.name} cannot hold exactly.")


def check_codes(*operands: Tensor) -> None:
    for codes in operands:
        kind = codes.dtype if isinstance(codes, Tensor) else type(codes).__name__
        if kind not in _CODE_TYPES:
            raise ValueError(
                f"Codes must be an integer tensor, not {kind}. "
                "Get them from encode(x, format), or from x.view(torch.uint16) for fp16 and bf16."
            )
        if codes.ndim == 0:
            raise ValueError("Codes need an axis to reduce, but these have none.")


def words_of(format: Format, multiplier: Multiplier) -> np.ndarray:
    """Of each code."""
    table = _word_table(format, multiplier)
    assert table is not None
    return table


@cache
def used_codes(format: Format) -> np.ndarray:
    """For each code, whether it stands for a value."""
    return np.array([value is not None for value in format.code_values])


def indices_of(codes: Tensor, format: Format) -> np.ndarray:
    """Into a table with an entry for each code."""
    indices, is_used = codes.cpu().numpy(), used_codes(format)
    if 8 * indices.itemsize < format.bits:
        raise ValueError(f"{format.name} codes have {format.bits} bits, which {codes.dtype} cannot hold.")
    if 8 * indices.itemsize == format.bits:
        indices = indices.view(f"u{indices.itemsize}")
    invalid = (indices < 0) | (indices >= len(is_used))
    if invalid.any() or (invalid := ~is_used[indices]).any():
        raise ValueError(f"{format.name} does not use the code {int(indices[invalid][0]):#04x}.")
    return indices
