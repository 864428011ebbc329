"""The one place that chooses whose kernels run. `cpu`, `cuda` and `portable` have the same four functions."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ..formats import Format
from . import cpu, portable, rule

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_KERNEL_BLOCKS = (0, 8, 16, 32, 64, 128)  # the kernels find a block's peak by halving, in registers


def is_plain(x: Tensor) -> bool:
    """False for a tensor subclass and under a tracer, which cannot see into a kernel."""
    return type(x) in _PLAIN_TYPES and not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )


@cache
def _has_kernels(format: Format, for_codes: bool, is_cpu: bool) -> bool:
    if format.block_rounds_up:
        return False
    if scales := format.block_scale_format:
        is_minifloat = scales.has_plain_codes and not (scales.is_integer or scales.flush_below)
        if not is_minifloat or rule.grid_flags(scales)[-2:] != rule.SCALE_FLAGS[-2:]:
            return False
    if not format.follows_rule:
        return is_cpu and not format.block and format.bits <= 8
    return format.block in _KERNEL_BLOCKS and (format.bits <= 8 or not for_codes)


def has_exact_triton() -> bool:
    """Before 3.6, its division flushes subnormals to 0."""
    return find_spec("triton") is not None and TorchVersion(import_module("triton").__version__) >= "3.6"


@cache
def _cuda() -> Any:
    """Triton is slow to import, comes with torch only on Linux, and needs a folder to compile in."""
    if not has_exact_triton():
        return portable
    folder = Path(import_module("triton").knobs.cache.dir)
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return import_module(".cuda", __package__) if os.access(nearest, os.W_OK) else portable


def kernels_for(x: Tensor, format: Format, for_codes: bool = False) -> Any:
    if not is_plain(x) or not _has_kernels(format, for_codes, x.is_cpu):
        return portable
    if x.is_cpu and x.dtype in cpu.TYPES:
        return cpu
    if x.is_cuda and x.dtype != torch.float64 and x.numel():
        return _cuda()
    return portable
