"""Run a CPU's convolutions channels-last, which is much faster, without the model or its caller seeing that."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any, tree_leaves, tree_map

from ..codecs.devices import is_plain
from ..interception.modules import standard_kind
from ..interception.wrapping import wrap, wrapped_methods
from .prepared import Prepared

_CACHED_ELEMENTS = 1 << 17


class _Thread(threading.local):
    keeps_layout = False  # inside a call of the whole model, which puts its outputs right at the end


_thread = _Thread()


def is_channels_last(x: Any) -> bool:
    is_image = isinstance(x, Tensor) and x.ndim == 4
    return is_image and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def _contiguous(image: Tensor) -> Tensor:
    """torch reads a channels-last tensor once per channel. A few rows at a time, those reads hit the cache."""
    if not (image.is_cpu and is_plain(image)) or image.requires_grad:
        return image.contiguous()
    result = torch.empty_like(image, memory_format=torch.contiguous_format)
    height = max(_CACHED_ELEMENTS * image.shape[2] // image.numel(), 1)
    for target, source in zip(result.split(height, 2), image.split(height, 2), strict=True):
        target.copy_(source)
    return result


def handed_on(output: Tensor) -> Tensor:
    """A convolution's output, in the layout that whatever comes next can take."""
    return output if _thread.keeps_layout or not is_channels_last(output) else _contiguous(output)


def can_skip_autograd(layer: nn.Module, x: Tensor) -> bool:
    """Whether a CPU kernel that torch does not differentiate, cast or trace may stand in for this float32 layer."""
    if not (is_plain(x) and x.is_cpu and x.dtype == torch.float32 == layer.weight.dtype and x.numel()):
        return False
    needs_gradients = torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in layer.parameters()))
    return not needs_gradients and not torch.is_autocast_enabled("cpu")


class _ChannelsLast:
    """Wraps a Conv2d. Its weight stays as it is, and oneDNN gets a rearranged copy once instead of on every call."""

    def __init__(self) -> None:
        self._packed = Prepared[Tensor]()

    def __call__(self, layer: Any, forward: Callable[..., Tensor], /, input: Tensor) -> Tensor:
        if not (is_plain(input) and input.is_cpu and input.ndim == 4):
            return forward(input)
        x = input.contiguous(memory_format=torch.channels_last)
        has_plain_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        if not (has_plain_padding and _has_onednn() and can_skip_autograd(layer, x)):
            return handed_on(forward(x))
        geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        pack = torch.ops.mkldnn._reorder_convolution_weight
        weight = self._packed.get(layer.weight, lambda: pack(layer.weight.detach(), *geometry, x.shape))
        return handed_on(torch.ops.mkldnn._convolution_pointwise(x, weight, layer.bias, *geometry, "none", [], ""))


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


class _UsualLayout:
    """Wraps the model. A `view` that calibration never met may need the usual layout, which it then gets for good."""

    def __init__(self) -> None:
        self._keeps_layout = True

    def __call__(self, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._keeps_layout:
            return forward(*args, **kwargs)
        versions = _versions((args, kwargs))
        outer, _thread.keeps_layout = _thread.keeps_layout, True
        try:
            output = forward(*args, **kwargs)
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            self._keeps_layout = _thread.keeps_layout = False
            if _versions((args, kwargs)) != versions:
                raise ValueError(
                    "The model changed its input, then needed another memory layout. Call it again."
                ) from error
            output = forward(*args, **kwargs)
        finally:
            _thread.keeps_layout = outer
        if not tree_any(is_channels_last, output):
            return output
        return tree_map(lambda x: _contiguous(x) if is_channels_last(x) else x, output)


def _versions(inputs: Any) -> list[int]:
    return [x._version for x in tree_leaves(inputs) if isinstance(x, Tensor) and not x.is_inference()]


def speed_up_convolutions(model: nn.Module, except_in: set[str]) -> None:
    """Each becomes the innermost wrapper, so call this before adding any other."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d) and standard_kind(module) and name not in except_in:
            assert not wrapped_methods(module)
            wrap(module, _ChannelsLast())


def keep_layout_inside(model: nn.Module) -> None:
    wrap(model, _UsualLayout())
