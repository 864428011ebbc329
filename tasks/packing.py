"""Spare the CPU's convolutions from rearranging their weights for every batch."""

from typing import Any

import torch
from torch import Tensor, nn

from quantlib.folding import is_channels_last
from quantlib.interception import Attached

_MIN_WEIGHTS = 1 << 18  # smaller ones are rearranged in the cache


class _PackedConvolution:
    """The oneDNN call behind `conv2d`, in the two steps into which torch.compile splits it."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self.usual, self.options = layer._conv_forward, (layer.padding, layer.stride, layer.dilation, layer.groups)
        self.weight = layer.weight
        self.packed: Tensor | None = None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (weight is self.weight and x.is_cpu and x.dtype == torch.float32 and is_channels_last(x)):
            return self.usual(x, weight, bias)
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *self.options, x.shape)
        return torch.ops.mkldnn._convolution_pointwise(x, self.packed, bias, *self.options, "none", [], "")


def with_packed_weights(model: nn.Module) -> nn.Module:
    """In place, for a model whose weights never change again. `apply` cannot know that, so it does not do this."""
    layer: Any
    for layer in model.modules() if torch.backends.mkldnn.is_available() else ():
        is_plain = type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        # A site that is quantized by catching its call of `conv2d` must go on making it.
        if is_plain and not isinstance(layer.forward, Attached) and layer.weight.numel() >= _MIN_WEIGHTS:
            layer._conv_forward = _PackedConvolution(layer)
    return model
