"""Tensors and their scales as the flat memory that a kernel walks."""

import math
from functools import lru_cache

import torch
from torch import Tensor

Sizes = tuple[int, ...]


def _memory_order(x: Tensor) -> list[int]:
    """The axes from the slowest in memory to the fastest."""
    return sorted(range(x.ndim), key=x.stride, reverse=True)


def dense(x: Tensor) -> Tensor:
    """x itself if it fills one stretch of memory in some axis order, otherwise a copy that does."""
    if x.is_neg():
        x = x.resolve_neg()
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return x
    return x if x.permute(_memory_order(x)).is_contiguous() else x.contiguous()


@lru_cache(maxsize=1024)
def _scale_view(
    shape: Sizes, strides: Sizes, own_shape: Sizes, own_strides: Sizes, least_run: int
) -> tuple[Sizes, Sizes, int]:
    """`lay_out` in numbers, which a model's layers ask for again and again."""
    steps = [0] * (len(shape) - len(own_shape)) + [
        step * (size > 1) for size, step in zip(own_shape, own_strides, strict=True)
    ]
    varying = [stride for stride, step in zip(strides, steps, strict=True) if step]
    run, slowest = min(varying), max(varying)
    spanned = sorted(
        (axis for axis in zip(strides, shape, steps, strict=True) if run <= axis[0] <= slowest), reverse=True
    )
    _, sizes, kept = zip(*spanned, strict=True)
    period = run * math.prod(sizes)
    fills_vectors = run == 1 and (period >= 256 or (period >= 64 and period % 32 == 0))
    if run < least_run and not fills_vectors and period * 16 <= math.prod(shape):
        return (-(-least_run // period), *sizes, run), (0, *kept, 0), 1
    return sizes, kept, run


def lay_out(x: Tensor, scale: Tensor, least_run: int = 0) -> tuple[Tensor, int]:
    """Scales in the order in which they repeat through x's memory, and how many consecutive elements share each.

    In place of a shorter run than `least_run` comes a scale per element, for a stretch that is small beside x.
    """
    scale = dense(scale)
    if scale.numel() == 1:
        return scale, x.numel()
    shape, strides, run = _scale_view(x.shape, x.stride(), scale.shape, scale.stride(), least_run)
    return scale if strides == (1,) else scale.as_strided(shape, strides).contiguous(), run


def extent_of(x: Tensor, axis: int) -> tuple[int, int]:
    """An axis's length and stride."""
    length = x.shape[axis] if x.ndim else 1
    return length, x.stride(axis) if length > 1 else 1
