"""What the kernels need of a format, made once for each device so that no call copies from the host."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..formats import Format
from . import rule
from .rule import NO_CODE

TOP_HALVES = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)


def arithmetic_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def scale_for(scale: float | Tensor, x: Tensor) -> Tensor:
    """As a tensor on x's device, because CUDA turns division by a host scalar into a multiplication."""
    dtype = arithmetic_type(x)
    if isinstance(scale, Tensor):
        return scale if scale.dtype == dtype and scale.device == x.device else scale.to(x.device, dtype)
    return torch.full((), scale, dtype=dtype, device=x.device)


def lasting_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """For a cache, which must hold a real tensor whichever mode asked for it first."""
    with torch.inference_mode(False), _disable_current_modes():
        return torch.from_numpy(array).to(device)


@cache
def grid_numbers(format: Format, dtype: torch.dtype, device: torch.device, saturate: bool = True) -> Tensor:
    precision = np.float64 if dtype == torch.float64 else np.float32
    return lasting_tensor(rule.grid_constants(format, precision, saturate=saturate), device)


def grid_for(format: Format, x: Tensor, saturate: bool = True) -> rule.Grid:
    return rule.unpack_grid(grid_numbers(format, arithmetic_type(x), x.device, saturate), rule.grid_flags(format))


@cache
def value_table(format: Format, device: torch.device) -> Tensor:
    """The float32 bits of each code, and of each byte that is none."""
    table = np.full(max(256, 2**format.bits), NO_CODE, np.int32)
    for code, value in enumerate(format.code_values):
        if value is not None:
            table[code] = np.float32(value).view(np.int32)
    return lasting_tensor(table, device)


@cache
def code_table(format: Format, saturate: bool, device: torch.device) -> Tensor:
    """The code of each rounded value, indexed by its top 16 bits, which hold all of a value this narrow."""
    values, table = TOP_HALVES, np.full(1 << 16, NO_CODE, np.int32)
    used = [(code, value) for code, value in enumerate(format.code_values) if value is not None]
    overflows = ~np.isnan(values) & (np.nan_to_num(values) > format.max) & (not saturate)
    overflows |= (np.nan_to_num(values) < format.min) & (not saturate)
    nan_codes = [code for code, value in used if math.isnan(value)]
    if nan_codes:
        table[np.isnan(values) | overflows] = nan_codes[-1]
        if nan_codes[0] < len(format.code_values) // 2:
            table[(np.isnan(values) | overflows) & ~np.signbit(values)] = nan_codes[len(nan_codes) // 2 - 1]
    for code, value in used:
        if math.isinf(value):
            table[overflows & (np.signbit(values) == (value < 0))] = code
        elif not math.isnan(value):
            table[np.float32(value).view(np.uint32) >> 16] = code
    return lasting_tensor(table, device)
