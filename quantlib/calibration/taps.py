"""Which input pixels a convolution multiplies for each position of its output."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from ..interception.operations import Call
from .sampling import Patches

_OUTSIDE = -(1 << 56)  # stays negative whatever the other axes add


@lru_cache(maxsize=1024)
def _taps_along(
    kind: str, step: int, inputs: int, outputs: int, size: int, stride: int, padding: int | str, dilation: int
) -> np.ndarray:
    """What one axis, whose neighbours are `step` pixels apart, adds to each (output position, tap)'s pixel."""
    margin = {"same": dilation * (size - 1) // 2, "valid": 0}[padding] if isinstance(padding, str) else padding
    at, offsets = np.arange(outputs)[:, None], np.arange(size) * dilation - margin
    index, remainder = (at * stride + offsets, 0) if kind == "conv" else np.divmod(at - offsets, stride)
    return np.where((index < 0) | (index >= inputs) | (remainder > 0), _OUTSIDE, index * step)


def patches_of(call: Call, output: Tensor) -> Patches:
    """The rows of a convolution, in the order of its output's positions."""
    pixels = call.input.movedim(call.channel_axis, -1).flatten(0, -2).contiguous()
    return Patches(pixels, output.numel() // output.shape[call.channel_axis], partial(_locate_taps, call, output))


def _locate_taps(call: Call, output: Tensor, positions: np.ndarray) -> np.ndarray:
    """The pixels that a convolution multiplies at some positions of its output. Padding is negative."""
    rank = call.weight.ndim - 2

    def per_axis(name: str, default: int) -> Sequence[Any]:
        value = call.arguments.get(name, default)
        values = [value] if isinstance(value, int | str) else list(value)
        return values * (rank // len(values))

    sizes = (x.shape[-rank:] for x in (call.input, output, call.weight))
    axes = list(zip(*sizes, per_axis("stride", 1), per_axis("padding", 0), per_axis("dilation", 1), strict=True))
    pixels, step = np.zeros((len(positions), 1), np.int64), 1
    for inputs, outputs, *geometry in reversed(axes):
        positions, at = np.divmod(positions, outputs)
        taps = _taps_along(call.kind, step, inputs, outputs, *geometry)[at]
        pixels, step = (taps[:, :, None] + pixels[:, None]).reshape(len(at), -1), step * inputs
    return pixels + positions[:, None] * step
