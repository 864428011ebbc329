"""Every linear layer and convolution as one thing: input rows times a weight matrix, group by group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .products import linear


def to_matrix(weight: Tensor, kind: str, groups: int) -> Tensor:
    """(groups, outputs per group, taps * inputs per group)."""
    if kind == "conv_transpose":
        return weight.unflatten(0, (groups, -1)).movedim(1, -1).flatten(2)
    return weight.movedim(1, -1).flatten(1).unflatten(0, (groups, -1))


def from_matrix(matrix: Tensor, kind: str, shape: Sequence[int]) -> Tensor:
    if kind == "conv_transpose":
        return matrix.unflatten(2, (*shape[2:], -1)).movedim(-1, 1).flatten(0, 1)
    return matrix.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def by_group(rows: Tensor, groups: int) -> Tensor:
    """(rows, taps, channels) as (groups, rows, taps * channels per group), to go with `to_matrix`."""
    return rows.unflatten(2, (groups, -1)).permute(2, 0, 1, 3).flatten(2)


def multiply_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    """(rows, output channels)."""
    if len(matrix) == 1:
        return linear(rows.flatten(1), matrix[0])
    if matrix.shape[1:] == (1, rows.shape[1]):  # depthwise
        return (rows * matrix[:, 0].T.contiguous()).sum(1)
    # As a channels-last convolution, which is many times faster than a batch of tiny matrix products.
    weight = matrix.flatten(0, 1).unflatten(1, (rows.shape[1], 1, -1)).permute(0, 3, 1, 2)
    return torch.conv2d(rows[:, :, None].permute(0, 3, 1, 2), weight, groups=len(matrix)).flatten(1)


def per_column(per_channel: Tensor, matrix: Tensor) -> Tensor:
    """Spread one value per input channel over a weight matrix's columns."""
    grouped = per_channel.to(matrix.device).view(len(matrix), 1, -1)
    return grouped.repeat(1, 1, matrix.shape[2] // grouped.shape[2])


def along(per_channel: Tensor, axis: int) -> Tensor:
    """Shaped to broadcast along `axis`, counted from the end."""
    return per_channel.view(-1, *[1] * (-1 - axis))


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def smoothed(matrix: Tensor, smoothing: Tensor | None) -> Tensor:
    return widened(matrix) if smoothing is None else widened(matrix) * per_column(smoothing, matrix)


def unsmoothed(matrix: Tensor, smoothing: Tensor | None) -> Tensor:
    return matrix if smoothing is None else matrix / per_column(smoothing, matrix)
