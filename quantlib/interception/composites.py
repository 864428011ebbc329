"""torch's fused operations, opened up so that each product inside can be seen."""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _without_dispatch(function: Any) -> FunctionType:
    """One of torch's Python functions, made to run its body where it would hand the whole call to a mode."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


multi_head_attention = _without_dispatch(functional.multi_head_attention_forward)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """scaled_dot_product_attention, as two products and a softmax."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    # As in torch, a query that may see nothing gives zeros.
    probabilities = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)
    return functional.dropout(probabilities, dropout_p).to(value.dtype) @ value


def grouped_product(
    multiply: Callable[[Tensor, Tensor], Tensor],
    rows: Tensor,
    experts: Tensor,
    offs: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """grouped_mm, as one product per expert. `offs` says where each expert's rows end."""
    *parts, unused = rows.tensor_split(offs.tolist())
    outputs = [multiply(part, experts[index]) for index, part in enumerate(parts)]
    outputs = outputs if bias is None else [output + own for output, own in zip(outputs, bias, strict=True)]
    return functional.pad(torch.cat(outputs), (0, 0, 0, len(unused))).to(out_dtype or rows.dtype)
