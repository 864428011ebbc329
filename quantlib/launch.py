"""Run the rounding rule over a tensor: a Numba loop on the CPU, a compiled kernel on CUDA, plain torch elsewhere."""

import math
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from . import kernels
from .formats import Format

# Scalars whose types tell a compiled loop what an address holds.
LIKE = {
    torch.float32: np.float32(0),
    torch.float16: np.int16(0),
    torch.bfloat16: np.uint16(0),
    torch.uint8: np.uint8(0),
}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MIN_PARALLEL_SIZE = 1 << 15
# From this size malloc maps fresh pages for every tensor, and faulting them in costs more than the arithmetic.
_MIN_HUGE_PAGE_BYTES = 1 << 25
_FIRST_PROCESS = os.getpid()


def runs_in_numba(x: Tensor) -> bool:
    """Tracers and tensor subclasses cannot see into a loop over addresses, so they get torch's operators."""
    is_plain = type(x) in _PLAIN_TYPES and x.is_cpu and x.dtype in LIKE
    return is_plain and not torch.compiler.is_compiling() and torch._C._get_tracing_state() is None


@cache
def _start_thread_pool() -> None:
    # Numba joins torch's OpenMP pool, and resets its size while doing so.
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)


def thread_count(size: int) -> int:
    """Follow torch's setting, except in a forked child, where OpenMP is unusable."""
    if size < _MIN_PARALLEL_SIZE or os.getpid() != _FIRST_PROCESS or (threads := torch.get_num_threads()) == 1:
        return 1
    _start_thread_pool()
    return threads


def memory_order(x: Tensor) -> list[int]:
    """The axes from the slowest in memory to the fastest."""
    return sorted(range(x.ndim), key=x.stride, reverse=True)


def dense(x: Tensor) -> Tensor:
    """x itself if it fills one stretch of memory in some axis order, otherwise a copy that does."""
    return x if x.is_contiguous() or x.permute(memory_order(x)).is_contiguous() else x.contiguous()


def _allocate(x: Tensor, dtype: torch.dtype) -> Tensor:
    size = x.numel() * dtype.itemsize
    if size < _MIN_HUGE_PAGE_BYTES:
        return torch.empty_like(x) if dtype == x.dtype else torch.empty_like(x, dtype=dtype)
    # NumPy asks the kernel for huge pages; torch does not.
    memory = np.empty(size + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][:size]
    return torch.empty(0, dtype=dtype, device="cpu").set_(
        torch.from_numpy(aligned).untyped_storage(), 0, x.shape, x.stride()
    )


def _lay_out(x: Tensor, scale: Tensor) -> tuple[Tensor, int]:
    """Scales in x's memory order, and how many consecutive elements share each."""
    order = memory_order(x)
    scale = scale.reshape((1,) * (x.ndim - scale.ndim) + scale.shape).permute(order)
    shape = [x.shape[axis] for axis in order]
    varying = [axis for axis, length in enumerate(scale.shape) if length > 1]
    first, end = varying[0], varying[-1] + 1
    scales = scale.reshape(scale.shape[first:end]).expand(shape[first:end]).contiguous()
    run = math.prod(shape[end:])
    if run == 1 and scales.numel() < 256:
        scales = scales.flatten().repeat(64)  # long enough to fill the vector loop
    return scales, run


def convert_on_cpu(
    x: Tensor, dtype: torch.dtype, scale: float | Tensor, constants: np.ndarray, table: int = 0
) -> tuple[Tensor, bool]:
    """The converted tensor, and whether some element had no code or no value."""
    x = dense(x.resolve_neg())
    result, size = _allocate(x, dtype), x.numel()
    if size == 0:
        return result, False
    if isinstance(scale, float) or scale.numel() == 1:
        layout = (float(scale), 0, 1, size)
    else:
        scales, run = _lay_out(x, scale)
        layout = (1.0, scales.data_ptr(), scales.numel(), run)
    threads = thread_count(size)
    loop, start = (kernels.convert, 0) if threads == 1 else (kernels.convert_in_parallel, threads)
    return result, loop(
        x.data_ptr(), LIKE[x.dtype], result.data_ptr(), LIKE[dtype], start, size, *layout, constants, table
    )


def arithmetic_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


@cache
def _constants_on(format: Format, dtype: torch.dtype, device: torch.device, saturate: bool) -> Tensor:
    constants = kernels.grid_constants(format, np.float64 if dtype == torch.float64 else np.float32, saturate=saturate)
    with torch.inference_mode(False):
        return torch.from_numpy(constants).to(device)


@torch.compiler.assume_constant_result
def constants_for(format: Format, x: Tensor, saturate: bool = True) -> Tensor:
    """The format's constants, kept on x's device so that no call copies from the host."""
    return _constants_on(format, arithmetic_type(x), x.device, saturate)


def grid_for(format: Format, x: Tensor, saturate: bool = True) -> kernels.Grid:
    return kernels.unpack_grid(constants_for(format, x, saturate), kernels.grid_flags(format))


def scale_for(scale: float | Tensor, x: Tensor) -> Tensor:
    """As a tensor on x's device, because CUDA turns division by a host scalar into a multiplication."""
    if isinstance(scale, Tensor):
        return scale.to(x.device, arithmetic_type(x))
    return torch.full((), scale, dtype=arithmetic_type(x), device=x.device)


def round_scaled(x: Tensor, scale: Tensor, constants: Tensor, flags: tuple[bool, bool, bool]) -> Tensor:
    grid = kernels.unpack_grid(constants, flags)
    return (kernels.round_to_grid(x.to(scale.dtype) / scale, grid) * scale).to(x.dtype)


@cache
def _compiled() -> Callable[..., Tensor]:
    # By default Triton divides approximately and its library functions flush subnormals.
    exact: dict[str, Any] = {"eager_numerics.division_rounding": True, "eager_numerics.disable_ftz": True}
    return torch.compile(round_scaled, dynamic=True, options=exact)


def round_fused(x: Tensor, format: Format, scale: Tensor) -> Tensor:
    """One kernel from torch.compile. Every input is viewed as 3-d, so that a few compilations serve all shapes."""
    x = dense(x.detach())
    scales, run = _lay_out(x, scale) if scale.numel() > 1 else (scale, x.numel())
    if x.numel() % (scales.numel() * run):
        scales = scales[: scale.numel()]
    flat = x.permute(memory_order(x)).reshape(-1, scales.numel(), run)
    result = _compiled()(flat, scales.reshape(-1, 1), constants_for(format, x), kernels.grid_flags(format))
    return result.as_strided(x.shape, x.stride())


@cache
def cpu_constants(format: Format, saturate: bool = True) -> np.ndarray:
    return kernels.grid_constants(format, np.float32, saturate=saturate)


def round_nearest(x: Tensor, format: Format, scale: float | Tensor) -> Tensor:
    """round(x / scale) * scale, with no checks and no host synchronisation."""
    if runs_in_numba(x):
        return convert_on_cpu(x, x.dtype, scale, cpu_constants(format))[0]
    if x.is_cuda and x.numel() > 1 and type(x) in _PLAIN_TYPES and not torch.compiler.is_compiling():
        return round_fused(x, format, scale_for(scale, x))
    return round_scaled(x, scale_for(scale, x), constants_for(format, x), kernels.grid_flags(format))


def round_stochastically(x: Tensor, format: Format, scale: float | Tensor, generator: torch.Generator) -> Tensor:
    """Round up with a probability equal to the distance from the value below, in steps."""
    grid, scale = grid_for(format, x), scale_for(scale, x)
    scaled = kernels.clip(x.to(scale.dtype) / scale, grid)
    step = kernels.step_at(scaled, grid)
    steps = scaled.abs() / step
    noise = torch.rand(x.shape, generator=generator, dtype=scale.dtype, device=generator.device).to(x.device)
    rounded = (steps.floor() + (noise < steps.frac())) * step
    return ((rounded.copysign(scaled) + grid.zero) * scale).to(x.dtype)
