"""The casts on the CPU: one vectorised Numba pass each."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor

from ...formats import Format, get_format
from .. import portable, rule
from ..constants import TOP_HALVES, code_table, grid_numbers, lasting_tensor, scale_for, value_table
from ..layout import dense, extent_of, lay_out
from . import blocks, elements
from .compiling import MIN_PARALLEL_SIZE, threads_for
from .intrinsics import TASK_BYTES, compiled, run_in_parallel
from .lanes import LIKE
from .searches import search_table

TYPES = set(LIKE)
if not get_host_cpu_features().get("f16c", True):
    TYPES.remove(torch.float16)  # LLVM would call a conversion routine that Numba does not link
IS_AMD = bool(get_host_cpu_features().get("sse4a"))  # no other maker has these instructions
_CPU = torch.device("cpu")
_MIN_VECTOR_RUN = 1024  # keeps the vector loop full
_TaskMemory = ctypes.c_int64 * (TASK_BYTES // 8)


def _run(loop: Callable[..., int], size: int, stop: int, *arguments: Any) -> int:
    """Run a loop from 0 to `stop`, on as many threads as `size` elements deserve."""
    if size < MIN_PARALLEL_SIZE:
        return loop(0, stop, *arguments)
    with threads_for(size) as threads:
        if threads == 1:
            return loop(0, stop, *arguments)
        scratch = _TaskMemory()
        memory = ctypes.addressof(scratch)
        return run_in_parallel(loop(memory, stop, *arguments), memory, threads, stop)


def _grid_address(format: Format, saturate: bool = True) -> int:
    return grid_numbers(format, torch.float32, _CPU, saturate).data_ptr()


@cache
def _coding(format: Format) -> Tensor:
    return lasting_tensor(elements.coding_constants(format), _CPU)


def _convert(
    x: Tensor,
    dtype: torch.dtype,
    format: Format,
    scale: float | Tensor,
    table: Tensor | None = None,
    saturate: bool = True,
) -> tuple[Tensor, bool]:
    """The converted tensor, and whether some element had no code or value. With no `table`, only finite ones have."""
    x = dense(x)
    result, size = torch.empty_like(x, dtype=dtype), x.numel()
    way: rule.Flags
    if format.follows_rule:
        way, flags = elements.BY_RULE if table is None else elements.BY_TABLE, rule.grid_flags(format)
        grid, table = _grid_address(format, saturate), _coding(format) if table is None and dtype != x.dtype else table
    else:
        way, grid, (table, flags) = elements.BY_SEARCH, 0, search_table(format, dtype == torch.uint8)
    kind = x.dtype, dtype, flags, way
    work = size, size, x.data_ptr(), result.data_ptr(), grid, 0 if table is None else table.data_ptr()
    if not isinstance(scale, Tensor) or scale.numel() == 1:
        return result, _run(compiled(elements.convert, *kind), *work, float(scale)) > elements.INFINITY_BITS
    if size == 0:
        return result, False
    scales, run = lay_out(x, scale_for(scale, x), _MIN_VECTOR_RUN)
    loop = compiled(elements.convert_channels, *kind)
    return result, _run(loop, *work, scales.data_ptr(), scales.numel(), run) > elements.INFINITY_BITS


def round_nearest(x: Tensor, format: Format, scale: float | Tensor) -> Tensor:
    if not format.follows_rule:
        return _convert(x.float(), torch.float32, format, scale)[0].to(x.dtype)
    return _convert(x, x.dtype, format, scale)[0]


def round_blocks(x: Tensor, format: Format, tensor_scale: float | Tensor | None, axis: int) -> Tensor:
    """The result keeps x's memory layout."""
    x = dense(x)
    result, size = torch.empty_like(x), x.numel()
    length, stride = extent_of(x, axis)
    scale_format = format.block_scale_format
    kind = x.dtype, rule.grid_flags(format), scale_format is not None or None, (True,) * format.block
    loop = compiled(blocks.adjacent if stride == 1 else blocks.strided, *kind)
    extent = (length,) if stride == 1 else (length, stride)
    count = size // (length * stride) * -(-length // format.block)
    grids = _grid_address(format), _grid_address(scale_format or format)
    kept = 0
    if scale_format and tensor_scale is None:
        ranks = torch.empty(count * stride, dtype=torch.int32, device="cpu")
        kept = ranks.data_ptr()
        largest = _run(loop, size, count, x.data_ptr(), 0, kept, *grids, 1.0, *extent)
        tensor_scale = rule.tensor_scale_for(blocks.magnitude_of(largest), np.float32(format.target))
    _run(loop, size, count, x.data_ptr(), result.data_ptr(), kept, *grids, float(tensor_scale or 1), *extent)
    return result


@cache
def _byte_tables(format: Format, saturate: bool) -> tuple[Tensor, Tensor | None]:
    """The code of each float whose low 16 bits are 0, and where there is none. The CPU looks bytes up much faster."""
    rounded = _convert(torch.from_numpy(TOP_HALVES), torch.float32, format, 1.0, None, saturate)[0]
    table = code_table(format, saturate, _CPU).numpy()[rounded.numpy().view(np.uint32) >> 16]
    codes, gaps = (lasting_tensor(part.astype(np.uint8), _CPU) for part in (table, table == rule.NO_CODE))
    return codes, gaps if rule.NO_CODE in table else None


def encode(x: Tensor, format: Format, scale: float | Tensor, saturate: bool) -> tuple[Tensor, bool]:
    """By arithmetic where the format and the data allow it, otherwise by the table."""
    if not format.follows_rule:
        codes, has_nan = _convert(x.float(), torch.uint8, format, scale)
        return portable.encode(x, format, scale, saturate) if has_nan else (codes, False)
    if saturate and format.has_plain_codes:
        codes, failed = _convert(x, torch.uint8, format, scale)
        if not failed:
            return codes, False
    table, gaps = _byte_tables(format, saturate)
    codes = _convert(x, torch.uint8, format, scale, table, saturate)[0]
    if gaps is None or not x.numel():
        return codes, False
    return codes, bool(_convert(x, torch.uint8, format, scale, gaps, saturate)[0].max())


def decode(codes: Tensor, format: Format, scale: float | Tensor) -> tuple[Tensor, bool]:
    if format.has_plain_codes:
        values, failed = _convert(codes, torch.float32, format, scale)
        if not failed:  # it does at Inf and NaN too
            return values, False
    return _convert(codes, torch.float32, get_format("uint8"), scale, value_table(format, _CPU))
