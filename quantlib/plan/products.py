"""Float32 products through oneDNN, where that is faster than the library that torch would take."""

from typing import Any

import torch
from torch import Tensor

from ..codecs.cpu import IS_AMD
from ..codecs.devices import is_plain

# torch's linear layers use MKL, which leaves an AMD processor's AVX-512 idle.
ONEDNN_IS_FASTER = IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ROWS_WORTH_A_COPY = 128


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether a float32 kernel that torch does not differentiate, cast or trace may stand in for its own."""
    for own in (x, weight) if bias is None else (x, weight, bias):
        if not (is_plain(own) and own.is_cpu and own.dtype == torch.float32 and own.numel()):
            return False
    is_dense = x.layout == torch.strided and not x.is_nested
    return is_dense and has_onednn() and not (needs_gradients(x, weight, bias) or torch.is_autocast_enabled("cpu"))


def prefers_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """For a linear layer."""
    if not (ONEDNN_IS_FASTER and suits_onednn(x, weight, bias)):
        return False
    fits = x.ndim > 1 and x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    return fits and (weight.is_contiguous() or x.shape[:-1].numel() >= _ROWS_WORTH_A_COPY)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """torch.nn.functional.linear."""
    if options or not prefers_onednn(input, weight, bias):
        return torch.nn.functional.linear(input, weight, bias, **options)
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(input.contiguous(), weight.contiguous(), bias, "none", [], "")
