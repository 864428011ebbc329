"""The `integer` back end: both sides as bytes, summed exactly in INT32 by oneDNN or cuBLAS."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import codecs
from ..formats import Format
from ..plan import Quantization, QuantizedWeight, Site
from ..plan.products import has_onednn
from . import layout, onednn
from .tensor_cores import Factors, TensorCores

_NAN_LEVEL = -128
_LONGEST_SUM = 2**31 // (255 * 127)


def _levels(format: Format) -> tuple[int, int]:
    """The least and the greatest value, counted in the format's smallest steps."""
    return round(format.min / format.min_step), round(format.max / format.min_step)


def _largest_level(how: Quantization) -> int:
    """Of a weight, whatever its zero points."""
    return max(map(abs, _levels(how.format)))


@cache
def _in_bytes(grid: Format) -> tuple[Format, int | None]:
    """The same values with their levels as codes, and the code of 0, which is None for two's complement."""
    low, high = _levels(grid)
    is_signed = low == -high
    if grid.is_integer and grid.bits == 8 and grid.has_plain_codes:
        return grid, None if is_signed else 0
    values: list[float | None] = [None] * 256
    for value in grid.finite_values:
        values[round(value / grid.min_step) - (0 if is_signed else low)] = value
    if is_signed:
        values[_NAN_LEVEL] = math.nan  # which spares `encode` a pass to look for it
    return replace(grid, name=f"{grid.name} levels", code_values=tuple(values)), None if is_signed else -low


def _twice(codes: Tensor, axis: int) -> Tensor:
    """Each channel twice in a row, with the channels last in memory."""
    doubled = codes.movedim(axis, -1).to(torch.int16, memory_format=torch.contiguous_format).mul_(0x0101)
    return doubled.view(torch.uint8).movedim(-1, axis)


def _in_halves(levels: Tensor) -> Tensor:
    """Each input channel as two that add up to it, to go with `_twice`."""
    half = (levels / 2).floor()
    return torch.stack([half, levels - half], 2).flatten(1, 2)


class IntegerKernels(TensorCores):
    def __init__(self, site: Site, weight: QuantizedWeight | None) -> None:
        super().__init__(site, weight)
        assert site.input is not None and site.weight is not None
        self._bytes, self._zero_point = _in_bytes(site.input.grid)
        low, high = _levels(site.input.grid)
        self._largest_input, self._input_span = high, high - low
        self._largest_level = _largest_level(site.weight)
        self._steps = site.input.format.min_step, site.weight.format.min_step

    @classmethod
    def supports(cls, site: Site, layer: Any) -> bool:
        if not (super().supports(site, layer) and site.input and site.weight):
            return False
        low, high = _levels(site.input.grid)
        are_levels = site.input.grid.follows_rule and site.weight.format.follows_rule
        fit_bytes = high - low <= 255 and _largest_level(site.weight) <= 127 and site.reduction <= _LONGEST_SUM
        if site.groups > 1:
            # For other groups oneDNN has only its reference code, which is fifty times slower than float.
            sizes = layer.weight.shape[1], len(layer.weight) // site.groups
            fit_bytes &= sizes == (1, 1) or not any(size % 4 for size in sizes)
        return are_levels and fit_bytes

    def has_kernels(self, x: Tensor) -> bool:
        return has_onednn() and onednn.is_available() if x.is_cpu else super().has_kernels(x)

    def product(self, x: Tensor, scale: float | Tensor, factors: Factors, bias: Tensor | None) -> Tensor | None:
        if not x.is_cpu:
            return super().product(x, scale, factors, bias)
        if (encoded := self._encode(x, scale)) is None:
            return None
        codes, zero_point = encoded
        largest_code = self._input_span if zero_point else self._largest_input
        is_depthwise = self.site.groups > 1 and factors.shape[1] == 1
        is_split = onednn.may_saturate(largest_code, self._largest_level, is_depthwise)
        codes = _twice(codes, 1 - len(factors.shape)) if is_split else codes

        def kernel() -> onednn.Kernel:
            levels, scales = factors.values() / self._steps[1], factors.scales * math.prod(self._steps)
            return onednn.Kernel(
                _in_halves(levels) if is_split else levels, scales, factors.geometry, codes, zero_point
            )

        run = factors.pack((zero_point, is_split), kernel)
        if factors.geometry is None:
            return run(codes.reshape(-1, codes.shape[-1]), bias).view(*x.shape[:-1], -1)
        return layout.handed_on(run(codes, bias)) if x.ndim == 4 else run(codes, bias).contiguous()

    def _encode(self, x: Tensor, scale: float | Tensor) -> tuple[Tensor, int] | None:
        """Unsigned bytes and the one that stands for 0. None if x holds NaN, which only floats can pass on."""
        try:
            codes = codecs.codes_of(x, self._bytes, scale)
        except ValueError:
            return None
        if self._zero_point is not None:
            return codes, self._zero_point
        least = int(codes.view(torch.int8).as_strided((codes.numel(),), (1,)).amin())
        if least == _NAN_LEVEL:
            return None
        # Behind a ReLU, the bytes need no zero point, and are small enough for any processor.
        return (codes, 0) if least >= 0 else (codes.add_(self._largest_input), self._largest_input)

    def sums(self, values: Tensor, factors: Factors) -> Tensor:
        """cuBLAS takes signed bytes, and sizes that are multiples of 8. Other sums are exact up to 2^24."""
        is_signed_byte = self._zero_point is None
        if factors.geometry or not is_signed_byte or any(size % 8 for size in factors.shape):
            return super().sums(values, factors)
        weight = factors.pack("int8", lambda: (factors.values() / self._steps[1]).to(torch.int8).contiguous())
        levels = values.reshape(-1, values.shape[-1])
        levels = levels if self._steps[0] == 1 else levels / self._steps[0]
        rows = torch.nn.functional.pad(levels.to(torch.int8), (0, 0, 0, -len(levels) % 32))
        # A row's sum is finite unless it holds NaN, and looking for NaN here would make the GPU wait.
        steps = (levels.sum(1, keepdim=True) * 0).add_(math.prod(self._steps))
        return (torch._int_mm(rows, weight.T)[: len(levels)] * steps).view(*values.shape[:-1], -1)
