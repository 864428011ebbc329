"""Blocks: a few neighbours along one axis, which share a scale."""

import torch
from torch import Tensor
from torch.nn import functional


def split(x: Tensor, size: int, axis: int = -1) -> Tensor:
    """Reshape to (..., blocks, size) with `axis` last. Zeros fill a short final block, unless it is the only one."""
    rows = torch.atleast_1d(x).movedim(axis, -1)
    size = min(size, rows.shape[-1] or size)
    if shortfall := -rows.shape[-1] % size:
        rows = functional.pad(rows, (0, shortfall))
    return rows.unflatten(-1, (rows.shape[-1] // size, size))


def join(blocks: Tensor, shape: torch.Size, axis: int = -1) -> Tensor:
    """The inverse of `split`."""
    length = shape[axis] if shape else 1
    return blocks.flatten(-2)[..., :length].movedim(-1, axis).reshape(shape)
