"""Run tensors of codes through the unit: decode, accumulate, add the bias, scale, and convert."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..codecs.casts import checked_scale, encode
from ..formats import Format
from . import arithmetic
from .operands import WIDE_FORMATS, check_codes, operand_format
from .summing import accumulate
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

    The result is the accumulator as int32 or float32, plus `bias`, which is in that type and those units.
    With a scale it is that times (a_scale * b_scale), in float32. With `out_format` it is the codes of that value
    at `out_scale`. The bias and the scales broadcast to the result.
    """
    if out_format is None and out_scale is not None:
        raise ValueError("out_scale needs an out_format.")
    totals = accumulate(a_codes, b_codes, a_format, b_format, unit).widened()
    if bias is not None:
        is_integer = totals.dtype == np.int32
        terms = _bias_bits(bias, totals.shape, is_integer)
        arithmetic.add_into(totals.reshape(-1).view(np.int32), terms, is_integer, unit.saturate)
    result = torch.from_numpy(totals)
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


def _bias_bits(bias: float | Tensor, shape: tuple[int, ...], is_integer: bool) -> np.ndarray:
    if not isinstance(bias, Tensor | int | float | np.number):
        raise ValueError(f"The bias must be a number or a tensor, not {type(bias).__name__}.")
    values = torch.as_tensor(bias, dtype=torch.float64, device="cpu").detach()
    if is_integer and not values.round().clamp(-(2**31), 2**31 - 1).equal(values):
        raise ValueError("An INT32 accumulator takes a bias of whole numbers that fit it: round(bias / the scales).")
    bits = (values.int() if is_integer else values.float().view(torch.int32)).numpy()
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
