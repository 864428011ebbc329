"""The casts in torch's own operators, for any device, format and tracer."""

import math

import torch
from torch import Tensor

from ..formats import Format
from . import blocks, rule, tables
from .constants import code_table, grid_for, scale_for, value_table


def _to_grid(x: Tensor, format: Format) -> Tensor:
    return rule.round_to_grid(x, grid_for(format, x)) if format.follows_rule else tables.nearest(x, format)


def round_nearest(x: Tensor, format: Format, scale: float | Tensor) -> Tensor:
    scale = scale_for(scale, x)
    return (_to_grid(x.to(scale.dtype) / scale, format) * scale).to(x.dtype)


def steps_at(x: Tensor, format: Format) -> Tensor:
    """The distance between the format's values around each element."""
    if not format.follows_rule:
        lower, upper = tables.neighbours(x, format)
        return upper - lower
    grid = grid_for(format, x)
    return rule.step_at(x.clamp(grid.low, grid.high), grid, grid.one).expand_as(x)


def round_stochastically(x: Tensor, format: Format, scale: float | Tensor, generator: torch.Generator) -> Tensor:
    """Round away from 0 with a probability equal to the distance from the value before, in steps."""
    scale = scale_for(scale, x)
    scaled = x.to(scale.dtype) / scale
    noise = torch.rand(x.shape, generator=generator, dtype=scale.dtype, device=generator.device).to(x.device)
    if format.follows_rule:
        grid = grid_for(format, x)
        scaled = rule.clip(scaled, grid)
        step = rule.step_at(scaled, grid, grid.one)
        steps = scaled.abs() / step
        magnitudes = (steps.floor() + (noise < steps.frac())) * step
        rounded = magnitudes.copysign(scaled) + grid.zero
    else:
        lower, upper = tables.neighbours(scaled, format)
        rounded = upper.where(noise < (scaled - lower) / (upper - lower), lower).where(~scaled.isnan(), scaled)
    return (rounded * scale).to(x.dtype)


def block_scales(split: Tensor, format: Format, tensor_scale: float | Tensor | None = None) -> Tensor:
    """One scale per block of `blocks.split`'s result. NaN and Inf do not count toward a block's range."""
    target = scale_for(format.target, split)
    peaks = split.abs().nan_to_num(0, 0).amax(-1, keepdim=True).to(target.dtype)
    grid = grid_for(format, peaks)
    if format.block_rounds_up:
        peaks = peaks.where(peaks.frexp().mantissa < 0.875, 1.5 * peaks).nan_to_num()
    if format.block_scale_format is None:
        return rule.block_scale(peaks, grid, None, None)
    if tensor_scale is None:
        tensor_scale = rule.tensor_scale_for(peaks.max(), target)
    return rule.block_scale(peaks, grid, grid_for(format.block_scale_format, peaks), scale_for(tensor_scale, peaks))


def round_blocks(
    x: Tensor, format: Format, tensor_scale: float | Tensor | None, axis: int, generator: torch.Generator | None = None
) -> Tensor:
    split = blocks.split(x, format.block, axis)
    scales = block_scales(split, format, tensor_scale)
    if generator is None:
        return blocks.join(round_nearest(split, format, scales), x.shape, axis)
    return blocks.join(round_stochastically(split, format, scales, generator), x.shape, axis)


def encode(x: Tensor, format: Format, scale: float | Tensor, saturate: bool) -> tuple[Tensor, bool]:
    """The codes, and whether some element had none."""
    scale = scale_for(scale, x)
    scaled = x.detach().to(scale.dtype) / scale
    if format.follows_rule and format.bits <= 8:
        rounded = rule.round_to_grid(scaled, grid_for(format, x, saturate))
        entries = code_table(format, saturate, x.device)[(rounded.float().view(torch.int32) >> 16) & 0xFFFF]
        return entries.to(torch.uint8), bool((entries == rule.NO_CODE).any())
    table = tables.table_of(format, scaled.dtype, x.device)
    codes = table.codes[tables.positions(_to_grid(scaled, format) if format.follows_rule else scaled, table)]
    nan_codes = (code for code, value in enumerate(format.code_values) if value is not None and math.isnan(value))
    codes = codes.masked_fill(scaled.isnan(), next(nan_codes, -1))
    return codes.to(torch.uint8 if format.bits <= 8 else torch.int32), bool((codes < 0).any())


def decode(codes: Tensor, format: Format, scale: float | Tensor) -> tuple[Tensor, bool]:
    """The values, and whether some code had none."""
    entries = value_table(format, codes.device)[codes.int()]
    return entries.view(torch.float32) * scale, bool((entries == rule.NO_CODE).any())
