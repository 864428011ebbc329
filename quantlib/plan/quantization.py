"""How one side of a layer, its input or its weight, is quantized."""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, get_args

import torch
from torch import Tensor

from .. import codecs
from ..codecs import blocks, portable
from ..formats import BLOCK_FORMAT_NAMES, Format, get_format, integer

# A channel is an output channel of a weight, a token is a row of an input, and a group runs along the summed axis.
Granularity = Literal["tensor", "channel", "token", "group"]
POWERS_OF_TWO = ("e8m0", "e8m0_rounded")
_SCALE_BITS = {"float32": 32, "bfloat16": 16, "e8m0": 8, "e8m0_rounded": 8}


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantization:
    """A code stands for (its value in `format` - zero point) * scale."""

    format: Format  # of the elements
    granularity: Granularity = "tensor"
    group_size: int = 0
    # A number for the tensor, one per output channel, or (groups, outputs, groups in a row) for a weight's groups.
    # None is dynamic: each tensor that is rounded gives its own.
    scale: float | Tensor | None = None
    scale_format: str | Format = "float32"  # or "bfloat16"; "e8m0" or "e8m0_rounded"; or a minifloat
    tensor_scale: float | None = None  # the unit of scales that are minifloats; None is dynamic
    is_asymmetric: bool = False
    zero_point: int | Tensor | None = None  # shaped like the scale
    # What the kernels round to: the elements in their blocks, or moved by the tensor's one zero point.
    grid: Format = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._check()
        grid = self.format
        if self.scale_format in POWERS_OF_TWO or isinstance(self.scale_format, Format):
            grid = _in_blocks(self.format, self.group_size, self.scale_format)
        elif isinstance(self.zero_point, int):
            grid = shifted(self.format, self.zero_point)
        object.__setattr__(self, "grid", grid)

    def _check(self) -> None:
        if self.granularity not in get_args(Granularity) or (self.granularity == "group") != (self.group_size > 0):
            raise ValueError(f"No scale is per {self.granularity} with a group size of {self.group_size}.")
        if not isinstance(self.scale_format, Format) and self.scale_format not in _SCALE_BITS:
            raise ValueError(f"A scale cannot be stored as {self.scale_format!r}.")
        if self.is_asymmetric and self.format.finite_values != tuple(range(2**self.format.bits)):
            raise ValueError(f"A zero point needs an unsigned integer format, which {self.format.name} is not.")
        extremes = self.scale.aminmax() if isinstance(self.scale, Tensor) else [self.scale]
        for value in (*extremes, self.tensor_scale):
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"A scale must be positive and finite, not {float(value)}.")

    @classmethod
    def in_blocks(cls, format: Format, tensor_scale: float | None = None) -> "Quantization":
        """A block format, such as MXFP4 or NVFP4, in its parts."""
        return cls(
            format=format.element,
            granularity="group",
            group_size=format.block,
            scale_format=format.block_scale_format or POWERS_OF_TWO[format.block_rounds_up],
            tensor_scale=tensor_scale,
        )

    @property
    def name(self) -> str:
        """Of the block format, if it makes one, and otherwise of the elements."""
        return self.grid.name if self.grid.block else self.format.name

    @property
    def scale_bits(self) -> int:
        return self.scale_format.bits if isinstance(self.scale_format, Format) else _SCALE_BITS[self.scale_format]

    def stored_bits(self, rows: int, columns: int) -> int:
        """Of a weight matrix, with its scales and zero points."""
        scales = 1 if self.granularity == "tensor" else rows * math.ceil(columns / (self.group_size or columns))
        bits_per_scale = self.scale_bits + self.is_asymmetric * self.format.bits
        tensor_scale_bits = 32 * isinstance(self.scale_format, Format)
        return rows * columns * self.format.bits + scales * bits_per_scale + tensor_scale_bits

    def measure(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """The MinMax scale and zero point of each run along the last axis. NaN and Inf do not count."""
        rows = rows.detach()
        if self.grid.block:
            return portable.block_scales(rows, self.grid, self.tensor_scale), None
        finite = rows.nan_to_num(0, 0, 0)
        low = finite.amin(-1, keepdim=True).float().clamp(max=0)
        high = finite.amax(-1, keepdim=True).float().clamp(min=0)
        scale = scale_from(high - low if self.is_asymmetric else high.maximum(-low), self.format)
        if self.scale_format == "bfloat16":
            scale = in_bfloat16(scale)
        return scale, (-low / scale).round().clamp(max=self.format.max) if self.is_asymmetric else None

    def round_at(
        self, x: Tensor, scale: float | Tensor, zero_point: Tensor | None, generator: torch.Generator | None = None
    ) -> Tensor:
        """To the elements' format, at a scale and a zero point that broadcast to x."""
        if zero_point is None:
            return codecs.simulate(x, self.format, scale, generator=generator)
        rounded = codecs.simulate(x, _levels(self.format.bits), scale, generator=generator)
        return rounded.clamp(-zero_point * scale, (self.format.max - zero_point) * scale).to(x.dtype)

    def round(self, x: Tensor, axis: int = -1, generator: torch.Generator | None = None) -> Tensor:
        """At one static scale, or at dynamic ones. The layer sums along `axis`."""
        if self.grid.block:
            return codecs.simulate(x, self.grid, self.tensor_scale, axis, generator)
        if self.scale is not None or not x.numel():
            return codecs.simulate(x, self.grid, self.scale, axis, generator)
        if self.granularity == "group":
            groups = blocks.split(x, self.group_size, axis)
            return blocks.join(self.round_at(groups, *self.measure(groups), generator), x.shape, axis)
        if self.granularity == "tensor":
            return self.round_at(x, *self.measure(x.flatten()), generator)
        rows = x.movedim(axis, -1)
        return self.round_at(rows, *self.measure(rows), generator).movedim(-1, axis)


def name_of(side: Quantization | None) -> str:
    return side.name if side else "fp32"


def scale_from(top: Tensor, format: Format) -> Tensor:
    """The float32 scale that maps `top` to the format's target. An all-zero tensor gets 1."""
    scale = top.float() / top.new_full((), format.target, dtype=torch.float32)
    return torch.where(top > 0, scale.clamp(min=2.0**-149), 1.0)


def in_bfloat16(scale: Tensor) -> Tensor:
    return scale.clamp(min=torch.finfo(torch.bfloat16).tiny).bfloat16().float()


@cache
def shifted(format: Format, zero_point: int) -> Format:
    """An unsigned integer format whose code `zero_point` stands for 0."""
    values = tuple(value - zero_point for value in format.finite_values)
    return replace(format, name=f"{format.name}-{zero_point}", code_values=values)


@cache
def _levels(bits: int) -> Format:
    """Wide enough for a code minus any zero point."""
    return integer("levels", bits + 1)


@cache
def _in_blocks(element: Format, size: int, scale_format: str | Format) -> Format:
    if scale_format == "e8m0_rounded":
        return replace(_in_blocks(element, size, "e8m0"), block_rounds_up=True)
    minifloat = scale_format if isinstance(scale_format, Format) else None
    parts = element, size, minifloat
    for known in map(get_format, BLOCK_FORMAT_NAMES):
        if (known.element, known.block, known.block_scale_format) == parts:
            return known
    peak = element.max * minifloat.max if minifloat else None
    return replace(element, block=size, block_scale_format=minifloat, preferred_peak=peak)
