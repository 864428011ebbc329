"""Run tensors of codes through the unit: decode, accumulate, add the bias, scale, and convert."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..codecs.casts import checked_scale, encode
from ..codecs.cpu.compiling import threads_for
from ..formats import Format
from . import arithmetic
from .operands import WIDE_FORMATS, Multiplier, check_codes, multiplier_for, operand_format, words_of
from .unit import DEFAULT_UNIT, Unit


def dot(
    a_codes: Tensor,
    b_codes: Tensor,
    a_format: str | Format,
    b_format: str | Format,
    *,
    unit: Unit = DEFAULT_UNIT,
    bias: float | Tensor | None = None,
    a_scale: float | Tensor | None = None,
    b_scale: float | Tensor | None = None,
    out_format: str | Format | None = None,
    out_scale: float | Tensor | None = None,
) -> Tensor:
    """Reduce the last axis as the hardware does, and broadcast the others.

    The result is the int32 or float32 accumulator, plus `bias`, which is in the accumulator's type and units.
    With a scale it is that times (a_scale * b_scale), in float32. With `out_format` it is the codes of that value
    at `out_scale`. The bias and the scales broadcast to the result.
    """
    multiplier = multiplier_for(a_format, b_format)
    check_codes(a_codes, b_codes)
    if not isinstance(unit, Unit):
        raise ValueError(f"unit must be a mac.Unit, not {unit!r}.")
    if out_format is None and out_scale is not None:
        raise ValueError("out_scale needs an out_format.")
    mode = arithmetic.Mode(multiplier.is_integer, multiplier.exponent_bits, multiplier.mantissa_bits, unit.saturate)
    a, b = words_of(a_codes, a_format, multiplier), words_of(b_codes, b_format, multiplier)
    totals = _accumulate(a, b, unit, multiplier, mode)
    if bias is not None:
        arithmetic.add_into(totals.reshape(-1), _bias_bits(bias, totals.shape, multiplier), mode)
    result = torch.from_numpy(totals).view(torch.int32 if multiplier.is_integer else torch.float32)
    if a_scale is not None or b_scale is not None:
        result = result.float() * _fp32_scale(_fp32_scale(a_scale, result) * _fp32_scale(b_scale, result), result)
    if out_format is not None:
        result = _convert(result.float() / _fp32_scale(out_scale, result), operand_format(out_format))
    return result.to(a_codes.device)


def matmul(a_codes: Tensor, b_codes: Tensor, a_format: str | Format, b_format: str | Format, **options: Any) -> Tensor:
    """`dot`, with its options, of each row of `a_codes` and each column of `b_codes`. Shapes follow torch.matmul."""
    check_codes(a_codes, b_codes)
    if b_codes.ndim > 1:
        b_codes = b_codes.mT
        if a_codes.ndim > 1:
            a_codes, b_codes = a_codes.unsqueeze(-2), b_codes.unsqueeze(-3)
    return dot(a_codes, b_codes, a_format, b_format, **options)


def _accumulate(a: np.ndarray, b: np.ndarray, unit: Unit, multiplier: Multiplier, mode: arithmetic.Mode) -> np.ndarray:
    """The accumulators' bits."""
    length = a.shape[-1]
    if length != b.shape[-1]:
        raise ValueError(f"The reduced axes differ in length: {length} and {b.shape[-1]}.")
    row_numbers = [np.arange(math.prod(x.shape[:-1]), dtype=np.uint32).reshape(x.shape[:-1]) for x in (a, b)]
    try:
        rows = np.stack(np.broadcast_arrays(*row_numbers), -1)
    except ValueError:
        raise ValueError(f"The leading axes {a.shape[:-1]} and {b.shape[:-1]} do not broadcast.") from None
    totals = np.zeros(rows.shape[:-1], np.int32)
    if totals.size == 0 or length == 0:
        return totals
    # Idle multipliers give 0, which changes no sum, so those that are never used are left out.
    cycles, positions = unit.cycles(multiplier, length), min(unit.products_per_cycle(multiplier), length)
    adders = np.array([adder for adder in unit.adders(multiplier) if adder[1] < positions], np.int64).reshape(-1, 2)
    padding = ((0, 0), (0, cycles * positions - length))
    a, b = (np.ascontiguousarray(np.pad(x.reshape(-1, length), padding)).reshape(-1, cycles, positions) for x in (a, b))
    work = (a, b, np.ascontiguousarray(rows.reshape(-1, 2)), totals.reshape(-1), adders, mode)
    with threads_for(totals.size * length) as threads:
        if threads == 1:
            arithmetic.accumulate(*work)
        else:
            arithmetic.accumulate_in_parallel(*work, threads)
    return totals


def _bias_bits(bias: float | Tensor, shape: tuple[int, ...], multiplier: Multiplier) -> np.ndarray:
    if not isinstance(bias, Tensor | int | float | np.number):
        raise ValueError(f"The bias must be a number or a tensor, not {type(bias).__name__}.")
    values = torch.as_tensor(bias, dtype=torch.float64, device="cpu").detach()
    if multiplier.is_integer and not values.round().clamp(-(2**31), 2**31 - 1).equal(values):
        raise ValueError("An INT32 accumulator takes a bias of whole numbers that fit it: round(bias / the scales).")
    bits = (values.int() if multiplier.is_integer else values.float().view(torch.int32)).numpy()
    try:
        return np.broadcast_to(bits, shape).flatten()
    except ValueError:
        raise ValueError(f"A bias of shape {bits.shape} does not broadcast to shape {shape}.") from None


def _fp32_scale(scale: float | Tensor | None, result: Tensor) -> Tensor:
    return torch.as_tensor(checked_scale(1.0 if scale is None else scale, result), dtype=torch.float32, device="cpu")


def _convert(values: Tensor, format: Format) -> Tensor:
    if format.name not in WIDE_FORMATS or format != operand_format(format.name):
        return encode(values, format)
    narrowed = values.clamp(format.min, format.max).to(WIDE_FORMATS[format.name][2])
    # Torch's bits for a converted NaN depend on the processor.
    return narrowed.view(torch.int16).masked_fill(values.isnan(), 0x7FFF).view(torch.uint16)
