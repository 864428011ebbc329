"""Block formats: a few neighbours along one axis share a scale taken from their own largest magnitude."""

import torch
from torch import Tensor
from torch.nn import functional

from . import launch, rule
from .formats import Format

_KERNEL_BLOCKS = (8, 16, 32, 64, 128)  # the kernels find a peak by halving, in registers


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
    grid = launch.grid_for(format, peaks)
    if format.block_scale_format is None:
        return rule.block_scale(peaks, grid, None, None)
    if tensor_scale is None:
        tensor_scale = rule.tensor_scale_for(peaks.max(), launch.scale_for(format.target, peaks))
    scale_grid = launch.grid_for(format.block_scale_format, peaks)
    return rule.block_scale(peaks, grid, scale_grid, launch.scale_for(tensor_scale, peaks))


def round_blocks(
    x: Tensor, format: Format, tensor_scale: float | Tensor | None, axis: int, generator: torch.Generator | None
) -> Tensor:
    has_kernel = generator is None and format.block in _KERNEL_BLOCKS
    if has_kernel and launch.runs_in_numba(x):
        return launch.round_blocks_on_cpu(x, format, axis, tensor_scale)
    if has_kernel and launch.runs_in_triton(x):
        return launch.round_blocks_on_gpu(x, format, axis, tensor_scale)
    blocks = split(x, format, axis)
    scales = block_scales(blocks, format, tensor_scale)
    if generator is None:
        return join(launch.round_nearest(blocks, format, scales), x.shape, axis)
    return join(launch.round_stochastically(blocks, format, scales, generator), x.shape, axis)
