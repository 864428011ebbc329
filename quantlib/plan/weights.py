"""A weight as hardware holds it: codes, with their scales and zero points."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import codecs
from ..codecs import blocks
from ..formats import Format
from .quantization import Quantization, scale_from


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    how: Quantization  # with nothing dynamic left in it
    codes: Tensor  # (groups, outputs per group, columns), like the weight matrix

    @classmethod
    def nearest(cls, matrix: Tensor, how: Quantization) -> "QuantizedWeight":
        how = fitted(matrix, how)
        runs = _runs(matrix, how)
        scale, zero_point = scales_of(how, matrix)
        if zero_point is None:
            codes = codecs.codes_of(runs, _code_format(how), scale)
        else:
            levels = (runs / scale).round() + zero_point
            codes = codecs.codes_of(levels, how.format, 1.0)
        return cls(how, _matrix(codes, how, matrix.shape))

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return replace(self, codes=self.codes.to(device))

    def unscaled(self) -> Tensor:
        """The codes' values less any zero point, for a weight without groups."""
        values, zero_point = (
            codecs.values_of(self.codes, _code_format(self.how), 1.0),
            scales_of(self.how, self.codes)[1],
        )
        return values if zero_point is None else values - zero_point

    def matrix(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that the codes stand for, in float32 or, if asked, float64."""
        how, runs = self.how, _runs(self.codes, self.how)
        scale, zero_point = scales_of(how, self.codes)
        format = _code_format(how)
        if zero_point is None and dtype != torch.float64:
            return _matrix(codecs.values_of(runs, format, scale), how, self.codes.shape)
        levels = codecs.values_of(runs, format, 1.0).to(torch.promote_types(dtype, torch.float32))
        return _matrix((levels if zero_point is None else levels - zero_point) * scale, how, self.codes.shape)


def _code_format(how: Quantization) -> Format:
    return how.grid if how.granularity == "tensor" else how.format


def _runs(matrix: Tensor, how: Quantization) -> Tensor:
    """With a last axis whose elements share a scale."""
    return blocks.split(matrix, how.group_size) if how.group_size else matrix


def _matrix(runs: Tensor, how: Quantization, shape: torch.Size) -> Tensor:
    return blocks.join(runs, shape) if how.group_size else runs


def scales_of(how: Quantization, matrix: Tensor) -> tuple[float | Tensor, Tensor | None]:
    """The scales, and any zero points but the tensor's one, shaped to broadcast to the matrix or to its groups."""
    assert how.scale is not None
    if not isinstance(how.scale, Tensor):
        return how.scale, None
    shape = (*matrix.shape[:2], -1, 1) if how.group_size else (*matrix.shape[:2], 1)
    zero_point = how.zero_point.to(matrix.device).float().view(shape) if isinstance(how.zero_point, Tensor) else None
    return how.scale.to(matrix.device).view(shape), zero_point


def for_outputs(how: Quantization, groups: int, outputs: slice) -> Quantization:
    """For some of the output channels in each of a weight matrix's groups."""
    tensors = {name: x for name in ("scale", "zero_point") if isinstance(x := getattr(how, name), Tensor)}
    parts: dict[str, Any] = {
        name: (x[:, outputs] if how.group_size else x.view(groups, -1)[:, outputs].flatten()).clone()
        for name, x in tensors.items()
    }
    return replace(how, **parts) if parts else how


def fitted(matrix: Tensor, how: Quantization) -> Quantization:
    """`how`, with whatever it leaves dynamic measured on this matrix."""
    if how.scale is not None:
        return how
    if isinstance(how.scale_format, Format) and how.tensor_scale is None:
        how = replace(how, tensor_scale=float(scale_from(matrix.abs().max(), how.grid)))
    if how.granularity == "tensor":
        scale, zero_point = how.measure(matrix.flatten())
        return replace(how, scale=float(scale), zero_point=None if zero_point is None else int(zero_point))
    scale, zero_point = how.measure(_runs(matrix, how))
    shape = scale.shape[:-1] if how.group_size else (-1,)
    zero_points = None if zero_point is None else zero_point.reshape(shape).int().cpu()
    return replace(how, scale=scale.reshape(shape).float().cpu(), zero_point=zero_points)


def round_matrix(matrix: Tensor, how: Quantization, seed: int | None = None) -> Tensor:
    """What `QuantizedWeight.nearest(matrix, how).matrix()` gives, in one pass and with a gradient."""
    generator = codecs.generator_for(seed, matrix.device)
    if not isinstance(how.scale, Tensor):
        return how.round(matrix, -1, generator)
    return _matrix(how.round_at(_runs(matrix, how), *scales_of(how, matrix), generator), how, matrix.shape)
