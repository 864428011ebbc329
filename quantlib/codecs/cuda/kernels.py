"""The CUDA kernels, which Triton compiles from the source of `rule`."""

# mypy: disable-error-code="assignment, call-arg"
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import rule
from ..rule import Grid

TILE = 1024  # elements to a program
OPTIONS = {"enable_fp_fusion": False}  # the CPU rounds after each operation
_NO_CODE = tl.constexpr(rule.NO_CODE)
_GRID_NUMBERS = tl.constexpr(rule.GRID_NUMBERS)
# The rule's globals. Triton looks up the names in annotations too.
_scope: dict[str, Any] = {"tl": tl, "Grid": Grid, "Any": tl.tensor, "__name__": __name__}


def _primitive(function: Callable[..., Any]) -> Any:
    return _scope.setdefault(function.__name__, triton.jit(function))


def _from_rule(function: Callable[..., Any]) -> Any:
    return _primitive(FunctionType(function.__code__, _scope))


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@_primitive
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@_primitive
def where(condition: tl.tensor, chosen: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(condition, chosen, otherwise)


@_primitive
def divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, divisor)


@_primitive
def bit_and(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (_bits(x) & _bits(mask)).to(tl.float32, bitcast=True)


@_primitive
def bit_or(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return (_bits(x) | _bits(bits)).to(tl.float32, bitcast=True)


@_primitive
def floats_between(x: tl.tensor, origin: tl.tensor) -> tl.tensor:
    return (_bits(x) - _bits(origin)).to(tl.float32)


clip_magnitude, clip, step_at = _from_rule(rule.clip_magnitude), _from_rule(rule.clip), _from_rule(rule.step_at)
shifted, round_to_grid = _from_rule(rule.shifted), _from_rule(rule.round_to_grid)
block_scale, tensor_scale_for = _from_rule(rule.block_scale), _from_rule(rule.tensor_scale_for)


@triton.jit
def _numbers(constants: tl.tensor) -> tl.tuple:
    """A Grid's numbers. Its flags are constants, which a function here cannot return."""
    numbers = ()
    for i in tl.static_range(_GRID_NUMBERS):
        numbers = numbers + (tl.load(constants + i),)  # noqa: RUF005
    return numbers


@triton.jit
def _round(x: tl.tensor, scale: tl.tensor, constants: tl.tensor, flags: tl.constexpr) -> tl.tensor:
    grid = Grid(*_numbers(constants), flags[0], flags[1], flags[2], flags[3], flags[4], flags[5])
    return round_to_grid(divide(x.to(tl.float32), scale), grid)


@triton.jit
def _scale_at(scale: tl.tensor, scales: tl.tensor, index: tl.tensor) -> tl.tensor:
    """From the pointer `scales` if there is one, and otherwise the number `scale`."""
    return tl.full((), scale, tl.float32) if scales is None else tl.load(scales + index)


@triton.jit
def _positions(size: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """In the type of `size`, which has 64 bits only if it needs them: dividing in 64 is slow."""
    return (tl.program_id(0) + 0 * size) * width + tl.arange(0, width)


@triton.jit
def convert(
    source: tl.tensor, target: tl.tensor, size: tl.tensor, scale: tl.tensor, scales: tl.tensor, channels: tl.tensor,
    run: tl.tensor, constants: tl.tensor, table: tl.tensor, failed: tl.tensor, flags: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    """As the CPU's `convert_channels`. Where `table` lacks a code or a value, this sets `failed`."""
    at = _positions(size, tile)
    is_inside = at < size
    x, scale = tl.load(source + at, is_inside, 0), _scale_at(scale, scales, at // run % channels)
    if source.dtype.element_ty == tl.uint8:
        entry = tl.load(table + x.to(tl.int32))
        result = entry.to(tl.float32, bitcast=True) * scale
    else:
        value = _round(x, scale, constants, flags)
        if table is None:
            result = value * scale
        else:
            # A GPU's arithmetic drops a NaN's sign, which has a code of its own.
            signs = x.to(tl.int16 if x.dtype.primitive_bitwidth == 16 else tl.int32, bitcast=True)
            entry = tl.load(table + ((_bits(value) >> 16) & 0xFFFF | where((value != value) & (signs < 0), 0x8000, 0)))
            result = entry
    tl.store(target + at, result.to(target.dtype.element_ty), is_inside)
    if table is not None:
        tl.store(failed, 1, tl.max(entry & _NO_CODE) > 0)


@triton.jit
def _finite_magnitude(x: tl.tensor) -> tl.tensor:
    return where(abs(x) < float("inf"), abs(x), 0.0)


@triton.jit
def finite_peak(source: tl.tensor, peak_bits: tl.tensor, size: tl.tensor, tile: tl.constexpr) -> None:
    at = _positions(size, tile)
    magnitudes = _finite_magnitude(tl.load(source + at, at < size, 0).to(tl.float32))
    tl.atomic_max(peak_bits, tl.max(_bits(magnitudes)), sem="relaxed")


@triton.jit
def round_blocks(
    source: tl.tensor, target: tl.tensor, size: tl.tensor, length: tl.tensor, stride: tl.tensor, constants: tl.tensor,
    scale_constants: tl.tensor, scale: tl.tensor, scales: tl.tensor, tensor_peak: tl.tensor, flags: tl.constexpr,
    block: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    """Along an axis of `length`, whose neighbours are `stride` apart. `size` includes what short blocks lack.

    With the bits of a `tensor_peak`, `scale` is the value to map that to.
    """
    index, per_row = _positions(size, tile // block), (length + block - 1) // block
    row, column = index // stride // per_row, (index // stride % per_row * block)[:, None] + tl.arange(0, block)[None]
    at = (row[:, None] * length + column) * stride + (index % stride)[:, None]
    is_inside = (index < size // block)[:, None] & (column < length)
    x = tl.load(source + at, is_inside, 0).to(tl.float32)
    grid = Grid(*_numbers(constants), None, None, None, None, None, None)
    peak = tl.max(_finite_magnitude(x), 1, keep_dims=True)
    if scale_constants is None:
        scale = block_scale(peak, grid, None, None)
    else:
        scale_grid = Grid(*_numbers(scale_constants), None, None, True, None, None, None)  # `rule.SCALE_FLAGS`
        tensor_scale = _scale_at(scale, scales, 0)
        if tensor_peak is not None:
            tensor_scale = tensor_scale_for(tl.load(tensor_peak).to(tl.float32, bitcast=True), tensor_scale)
        scale = block_scale(peak, grid, scale_grid, tensor_scale)
    result = _round(x, scale, constants, flags) * scale
    tl.store(target + at, result.to(target.dtype.element_ty), is_inside)


def run(kernel: Any, x: Tensor, result: Tensor, size: int, *arguments: Any, tile: int = TILE) -> None:
    """Triton launches on the current device, which need not be x's."""
    with torch.cuda.device(x.get_device()):
        kernel[(-(-size // tile),)](x, result, size, *arguments, tile, **OPTIONS)
