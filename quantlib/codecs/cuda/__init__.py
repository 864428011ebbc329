"""The casts on CUDA: one Triton kernel each. Only `encode` and `decode` wait for the GPU."""

import torch
from torch import Tensor

from ...formats import Format
from .. import rule
from ..constants import code_table, grid_numbers, scale_for, value_table
from ..layout import dense, extent_of, lay_out
from . import kernels


def _convert(
    x: Tensor,
    dtype: torch.dtype,
    format: Format,
    scale: float | Tensor,
    table: Tensor | None = None,
    saturate: bool = True,
) -> tuple[Tensor, bool]:
    """The converted tensor, and whether `table` lacked some element's code or value."""
    x = dense(x)
    result, grid = torch.empty_like(x, dtype=dtype), grid_numbers(format, torch.float32, x.device, saturate)
    failed = None if table is None else x.new_zeros(1, dtype=torch.int32)
    scaling: tuple[float, Tensor | None, int, int]
    if isinstance(scale, Tensor):
        scales, run = lay_out(x, scale_for(scale, x))
        scaling = 1.0, scales, scales.numel(), run
    else:
        scaling = float(scale), None, 1, 1
    kernels.run(kernels.convert, x, result, x.numel(), *scaling, grid, table, failed, rule.grid_flags(format))
    return result, failed is not None and bool(failed)


def round_nearest(x: Tensor, format: Format, scale: float | Tensor) -> Tensor:
    return _convert(x, x.dtype, format, scale)[0]


def round_blocks(x: Tensor, format: Format, tensor_scale: float | Tensor | None, axis: int) -> Tensor:
    x = dense(x)
    result, (length, stride) = torch.empty_like(x), extent_of(x, axis)
    grids = [own and grid_numbers(own, torch.float32, x.device, True) for own in (format, format.block_scale_format)]
    size = x.numel() // length * -(-length // format.block) * format.block
    scaling = (1.0, tensor_scale) if isinstance(tensor_scale, Tensor) else (float(tensor_scale or 1), None)
    peak = None
    if format.block_scale_format and tensor_scale is None:
        peak, scaling = x.new_zeros((), dtype=torch.int32), (format.target, None)
        kernels.run(kernels.finite_peak, x, peak, x.numel(), tile=8 * kernels.TILE)
    work = (length, stride, *grids, *scaling, peak, rule.grid_flags(format), format.block)
    # Side by side, blocks are read a row at a time, and a row should fill a memory transaction.
    tile = kernels.TILE if stride == 1 else 64 * format.block
    kernels.run(kernels.round_blocks, x, result, size, *work, tile=tile)
    return result


def encode(x: Tensor, format: Format, scale: float | Tensor, saturate: bool) -> tuple[Tensor, bool]:
    return _convert(x, torch.uint8, format, scale, code_table(format, saturate, x.device), saturate)


def decode(codes: Tensor, format: Format, scale: float | Tensor) -> tuple[Tensor, bool]:
    return _convert(codes, torch.float32, format, scale, value_table(format, codes.device))
