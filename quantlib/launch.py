"""Run the rounding rule over a tensor: a Numba loop on the CPU, a Triton kernel on CUDA, plain torch elsewhere."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numba
import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from numba.types import Tuple, float64, int64
from torch import Tensor, empty_like, strided
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _disable_current_modes

from . import block_kernels, kernels, rule
from .formats import Format, get_format
from .intrinsics import TASK_BYTES, compiled, run_in_parallel
from .lanes import LIKE
from .layout import allocate, dense, extent_of, lay_out

_LOOP_TYPES = set(LIKE)
if not get_host_cpu_features().get("f16c", True):
    _LOOP_TYPES.remove(torch.float16)  # LLVM would call a conversion routine that Numba does not link
_HAS_TRITON = find_spec("triton") is not None  # torch brings it on Linux
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MIN_PARALLEL_SIZE = 1 << 15
_MIN_VECTOR_RUN = 1024  # keeps the vector loop full
_FIRST_PROCESS = os.getpid()
_TaskMemory = ctypes.c_int64 * (TASK_BYTES // 8)
_pool = threading.local()
_held_by_address: list[np.ndarray] = []
_flags_of = cache(rule.grid_flags)


def _is_plain(x: Tensor) -> bool:
    """Tracers and tensor subclasses cannot see into a kernel, so they get torch's operators."""
    return type(x) in _PLAIN_TYPES and not (
        is_compiling() or _is_tracing() or _are_functorch_transforms_active() or _len_torch_dispatch_stack()
    )


def runs_in_numba(x: Tensor) -> bool:
    return _is_plain(x) and x.is_cpu and x.dtype in _LOOP_TYPES


def runs_in_triton(x: Tensor) -> bool:
    return _HAS_TRITON and _is_plain(x) and x.is_cuda and x.dtype != torch.float64 and x.numel() > 0


def thread_count(size: int) -> int:
    """Follow torch's setting, except in a forked child, where OpenMP is unusable."""
    if size < _MIN_PARALLEL_SIZE or os.getpid() != _FIRST_PROCESS or (threads := torch.get_num_threads()) == 1:
        return 1
    if getattr(_pool, "threads", None) != threads:
        # Numba shares torch's OpenMP pool: it must ask for as many threads, and it resets the count when it starts.
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)
        _pool.threads = threads
    return threads


def _run(loop: Callable[..., int], size: int, stop: int, *arguments: Any) -> int:
    """Run a loop from 0 to `stop`, on as many threads as `size` elements deserve."""
    if size < _MIN_PARALLEL_SIZE or (threads := thread_count(size)) == 1:
        return loop(0, stop, *arguments)
    scratch = _TaskMemory()
    memory = ctypes.addressof(scratch)
    return run_in_parallel(loop(memory, stop, *arguments), memory, threads, stop)


def _address_of(constants: np.ndarray) -> int:
    _held_by_address.append(constants)
    return constants.ctypes.data


@cache
def _cpu_grid(format: Format, saturate: bool = True) -> int:
    return _address_of(rule.grid_constants(format, np.float32, saturate=saturate))


@cache
def _cpu_coding(format: Format) -> int:
    return _address_of(kernels.coding_constants(format))


def convert_on_cpu(
    x: Tensor,
    dtype: torch.dtype,
    format: Format,
    scale: float | Tensor,
    table: Tensor | None = None,
    saturate: bool = True,
) -> tuple[Tensor, bool]:
    """The converted tensor, and whether some element had no code or value. With no `table`, only finite ones have."""
    x = dense(x)
    result, size = allocate(x, dtype), x.numel()
    kind = x.dtype, dtype, _flags_of(format), table is not None or None
    codes = table.data_ptr() if table is not None else 0 if dtype == x.dtype else _cpu_coding(format)
    work = size, size, x.data_ptr(), result.data_ptr(), _cpu_grid(format, saturate), codes
    if type(scale) is float or not isinstance(scale, Tensor) or scale.numel() == 1:
        return result, _run(compiled(kernels.convert, *kind), *work, float(scale)) > kernels.INFINITY_BITS
    if size == 0:
        return result, False
    scales, run = lay_out(x, scale_for(scale, x), _MIN_VECTOR_RUN)
    loop = compiled(kernels.convert_channels, *kind)
    return result, _run(loop, *work, scales.data_ptr(), scales.numel(), run) > kernels.INFINITY_BITS


@lru_cache(maxsize=1024)
def _rounding_loop(format: str | Format, dtype: torch.dtype) -> tuple[Callable[..., int], int] | None:
    """The machine code itself, without Numba's look at the arguments' types, and the format's constants."""
    format = get_format(format)
    if format.block or not dtype.is_floating_point:
        return None
    loop = compiled(kernels.convert, dtype, dtype, _flags_of(format), None)
    return loop.compile((int64, int64, Tuple((int64, int64, int64, int64, float64)))), _cpu_grid(format)


def round_if_small(x: Any, format: Any, scale: Any) -> Tensor | None:
    """A short cut past checks and layers that take longer than rounding a few thousand elements. It refuses nothing."""
    if (
        runs_in_numba(x)
        and type(scale) is float
        and 1e-38 < scale < 1e38
        and (size := x.numel()) < _MIN_PARALLEL_SIZE
        and x.layout is strided
        and not (x.requires_grad or x.is_nested or x.is_neg())
        and x.is_contiguous()
        and isinstance(format, (str, Format))
        and (found := _rounding_loop(format, x.dtype))
    ):
        result = empty_like(x)
        found[0](0, size, (x.data_ptr(), result.data_ptr(), found[1], 0, scale))
        return result
    return None


def round_blocks_on_cpu(x: Tensor, format: Format, axis: int, tensor_scale: float | Tensor | None) -> Tensor:
    """The result keeps x's memory layout."""
    x = dense(x)
    result, size = allocate(x, x.dtype), x.numel()
    length, stride = extent_of(x, axis)
    scale_format = format.block_scale_format
    kind = x.dtype, _flags_of(format), scale_format is not None or None, (True,) * format.block
    loop = compiled(block_kernels.adjacent if stride == 1 else block_kernels.strided, *kind)
    count = size // (length * stride) * -(-length // format.block)
    grids, extent = (_cpu_grid(format), _cpu_grid(scale_format or format)), (length, stride)[: 1 + (stride > 1)]
    kept = 0
    if scale_format and tensor_scale is None:
        ranks = torch.empty(count * stride, dtype=torch.int32, device="cpu")
        largest = _run(loop, size, count, x.data_ptr(), 0, kept := ranks.data_ptr(), *grids, 1.0, *extent)
        tensor_scale = rule.tensor_scale_for(block_kernels.magnitude_of(largest), np.float32(format.target))
    _run(loop, size, count, x.data_ptr(), result.data_ptr(), kept, *grids, float(tensor_scale or 1), *extent)
    return result


def arithmetic_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def lasting_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """For a cache, which must hold a real tensor whichever mode asked for it first."""
    with torch.inference_mode(False), _disable_current_modes():
        return torch.from_numpy(array).to(device)


@cache
def _constants_on(format: Format, dtype: torch.dtype, device: torch.device, saturate: bool) -> Tensor:
    precision = np.float64 if dtype == torch.float64 else np.float32
    return lasting_tensor(rule.grid_constants(format, precision, saturate=saturate), device)


@torch.compiler.assume_constant_result
def constants_for(format: Format, x: Tensor, saturate: bool = True) -> Tensor:
    """The format's constants, kept on x's device so that no call copies from the host."""
    return _constants_on(format, arithmetic_type(x), x.device, saturate)


@torch.compiler.assume_constant_result
def _flags_for(format: Format) -> rule.Flags:
    """Cached, since finding them reads every code, and out of a tracer's sight, since it would ignore the cache."""
    return _flags_of(format)


def grid_for(format: Format, x: Tensor, saturate: bool = True) -> rule.Grid:
    return rule.unpack_grid(constants_for(format, x, saturate), _flags_for(format))


def scale_for(scale: float | Tensor, x: Tensor) -> Tensor:
    """As a tensor on x's device, because CUDA turns division by a host scalar into a multiplication."""
    dtype = arithmetic_type(x)
    if isinstance(scale, Tensor):
        return scale if scale.dtype == dtype and scale.device == x.device else scale.to(x.device, dtype)
    return torch.full((), scale, dtype=dtype, device=x.device)


@cache
def _cuda() -> Any:
    """Triton is slow to import, and so is an import statement beside a launch."""
    return import_module(".cuda", __package__)


def convert_on_gpu(
    x: Tensor,
    dtype: torch.dtype,
    format: Format,
    scale: float | Tensor,
    table: Tensor | None = None,
    saturate: bool = True,
) -> tuple[Tensor, bool]:
    """As `convert_on_cpu`. Only with a `table` does it wait for the GPU."""
    x, cuda = dense(x), _cuda()
    result, constants = empty_like(x, dtype=dtype), _constants_on(format, torch.float32, x.device, saturate)
    failed = None if table is None else x.new_zeros(1, dtype=torch.int32)
    number, scales, run = (1.0, *lay_out(x, scale_for(scale, x))) if isinstance(scale, Tensor) else (scale, None, 1)
    scaling = float(number), scales, 1 if scales is None else scales.numel(), run
    cuda.run(cuda.convert, x, result, x.numel(), *scaling, constants, table, failed, _flags_of(format))
    return result, failed is not None and bool(failed)


def round_blocks_on_gpu(x: Tensor, format: Format, axis: int, tensor_scale: float | Tensor | None) -> Tensor:
    x, cuda = dense(x), _cuda()
    result, (length, stride) = empty_like(x), extent_of(x, axis)
    grids = [own and _constants_on(own, torch.float32, x.device, True) for own in (format, format.block_scale_format)]
    size = x.numel() // length * -(-length // format.block) * format.block
    scaling = (1.0, tensor_scale) if isinstance(tensor_scale, Tensor) else (float(tensor_scale or 1), None)
    peak = None
    if format.block_scale_format and tensor_scale is None:
        peak, scaling = x.new_zeros((), dtype=torch.int32), (format.target, None)
        cuda.run(cuda.finite_peak, x, peak, x.numel(), tile=8 * cuda.TILE)
    work = (length, stride, *grids, *scaling, peak, _flags_of(format), format.block)
    # Side by side, blocks are read a row at a time, and a row should fill a memory transaction.
    cuda.run(cuda.round_blocks, x, result, size, *work, tile=cuda.TILE if stride == 1 else 64 * format.block)
    return result


def round_nearest(x: Tensor, format: Format, scale: float | Tensor) -> Tensor:
    """round(x / scale) * scale, with no checks and no host synchronisation."""
    if runs_in_numba(x):
        return convert_on_cpu(x, x.dtype, format, scale)[0]
    if runs_in_triton(x):
        return convert_on_gpu(x, x.dtype, format, scale)[0]
    scale = scale_for(scale, x)
    return (rule.round_to_grid(x.to(scale.dtype) / scale, grid_for(format, x)) * scale).to(x.dtype)


def round_stochastically(x: Tensor, format: Format, scale: float | Tensor, generator: torch.Generator) -> Tensor:
    """Round up with a probability equal to the distance from the value below, in steps."""
    grid, scale = grid_for(format, x), scale_for(scale, x)
    scaled = rule.clip(x.to(scale.dtype) / scale, grid)
    step = rule.step_at(scaled, grid, grid.one)
    steps = scaled.abs() / step
    noise = torch.rand(x.shape, generator=generator, dtype=scale.dtype, device=generator.device).to(x.device)
    rounded = (steps.floor() + (noise < steps.frac())) * step
    return ((rounded.copysign(scaled) + grid.zero) * scale).to(x.dtype)
