"""Let a CPU's convolutions pass on channels-last tensors, without the model or its caller seeing that."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any, tree_leaves, tree_map

from ..codecs.devices import is_plain
from ..interception.wrapping import wrap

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


def keep_layout_inside(model: nn.Module) -> None:
    wrap(model, _UsualLayout())
