"""Block formats: a few neighbours along one axis share a scale taken from their own largest magnitude."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from . import launch
from .formats import Format
from .intrinsics import bit_and


def split(x: Tensor, format: Format, axis: int) -> Tensor:
    """Reshape to (..., blocks, block) with `axis` last. Zeros fill a short final block."""
    rows = torch.atleast_1d(x).movedim(axis, -1)
    if shortfall := -rows.shape[-1] % format.block:
        rows = functional.pad(rows, (0, shortfall))
    return rows.unflatten(-1, (rows.shape[-1] // format.block, format.block))


def join(blocks: Tensor, shape: torch.Size, axis: int) -> Tensor:
    """The inverse of `split`."""
    return blocks.flatten(-2)[..., : shape[axis] if shape else 1].movedim(-1, axis).reshape(shape)


def block_scales(blocks: Tensor, format: Format, tensor_scale: float | Tensor | None = None) -> Tensor:
    """One scale per block of `split`'s result. NaN and Inf do not count toward a block's range."""
    peaks = blocks.abs().nan_to_num(0, 0).amax(-1, keepdim=True).to(launch.arithmetic_type(blocks))
    if format.block_scale_format is None:
        # From the bits, since in float32 floor(log2(127.99999)) is 7.
        binades = bit_and(peaks, peaks.new_full((), math.inf))
        return (binades * 2.0 ** (1 - math.frexp(format.max)[1])).clamp(2.0**-127, 2.0**127)
    if tensor_scale is None:
        tensor_scale = peaks.max() / launch.scale_for(format.target, peaks)
        tensor_scale = torch.where(tensor_scale > 0, tensor_scale, 1.0)
    tensor_scale = launch.scale_for(tensor_scale, peaks)
    relative = peaks / launch.scale_for(format.max, peaks) / tensor_scale
    relative = launch.round_nearest(
        relative.clamp(min=format.block_scale_format.min_step), format.block_scale_format, 1.0
    )
    return (relative * tensor_scale).clamp(min=2.0**-149)
