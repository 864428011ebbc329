"""The multiplications that stay in float, and how many multiply-accumulates they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_RECURRENT = {f"{name}{cell}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")}
UNSUPPORTED = _RECURRENT | {"einsum", "tensordot", "bilinear", "mv", "addmv", "addbmm", "deform_conv2d", "conv_tbc"}
UNSUPPORTED |= {"_grouped_mm", "grouped_mm_fallback"}


def run_and_count(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, int]:
    from torch.utils.flop_counter import FlopCounterMode

    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    settings = [backend.enabled for backend in backends]
    try:
        for backend in backends:  # their fused recurrent layers hide the products
            backend.enabled = False
        with FlopCounterMode(display=False) as counter:
            result = func(*args, **kwargs)
    finally:
        for backend, setting in zip(backends, settings, strict=True):
            backend.enabled = setting
    if (flops := counter.get_total_flops()) or not isinstance(result, Tensor) or not isinstance(args[0], Tensor):
        return result, flops // 2
    # The counter does not know every operation.
    reduction = args[2][0].numel() if "deform" in func.__name__ else args[0].shape[-1]
    return result, result.numel() * reduction
