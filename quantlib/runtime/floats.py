"""Speed that owes nothing to quantization: a CPU's float layers through oneDNN, with convolutions channels-last."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..codecs.devices import is_plain
from ..interception.copying import independent_copy
from ..interception.dispatch import is_intercepted
from ..interception.modules import is_gpt2_linear, linear_weight, standard_kind
from ..interception.wrapping import wrap
from ..plan import products
from .layout import handed_on, keep_layout_inside
from .prepared import Prepared


class _ChannelsLast:
    """Wraps a Conv2d. Its weight stays as it is, and oneDNN gets a rearranged copy once instead of on every call."""

    def __init__(self) -> None:
        self._packed = Prepared[Tensor]()

    def __call__(self, layer: Any, forward: Callable[..., Tensor], /, input: Tensor) -> Tensor:
        if not (is_plain(input) and input.is_cpu and input.ndim == 4) or is_intercepted():
            return forward(input)
        x = input.contiguous(memory_format=torch.channels_last)
        has_plain_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        if not (has_plain_padding and products.suits_onednn(x, layer.weight, layer.bias)):
            return handed_on(forward(x))
        geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        pack = torch.ops.mkldnn._reorder_convolution_weight
        weight = self._packed.get(layer.weight, lambda: pack(layer.weight.detach(), *geometry, x.shape), x.shape)
        return handed_on(torch.ops.mkldnn._convolution_pointwise(x, weight, layer.bias, *geometry, "none", [], ""))


def _linear(layer: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 1 and not kwargs and not torch.compiler.is_compiling() and not is_intercepted():
        operands = args[0], linear_weight(layer), layer.bias
        if products.prefers_onednn(*operands):
            return products.linear(*operands)
    return forward(*args, **kwargs)


def speed_up(model: nn.Module, channels_last: bool) -> None:
    for module in model.modules():
        if channels_last and isinstance(module, nn.Conv2d) and standard_kind(module):
            wrap(module, _ChannelsLast(), innermost=True)
        elif products.ONEDNN_IS_FASTER and (standard_kind(module) == "linear" or is_gpt2_linear(module)):
            wrap(module, _linear, innermost=True)


def sped_up(model: nn.Module, channels_last: bool) -> nn.Module:
    """The float model on the kernels that its quantized forms have. It shares the model's parameters."""
    if not (channels_last or products.ONEDNN_IS_FASTER):
        return model
    speed_up(twin := independent_copy(model, {id(own): own for own in model.parameters()}), channels_last)
    if channels_last:
        keep_layout_inside(twin)
    return twin
