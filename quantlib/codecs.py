"""Convert between floats and a format's values or codes."""

import math
from functools import cache, lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import blocks, launch, rule
from .formats import Format, get_format

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_FLOAT32_RANGE = (2.0**-149, float(np.finfo(np.float32).max))
_FLOAT64_RANGE = (math.ulp(0), float(np.finfo(np.float64).max))
_TOP_HALVES = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)


def fake_quantize(
    x: Tensor,
    format: str | Format,
    scale: float | Tensor | None = None,
    *,
    axis: int = -1,
    seed: int | torch.Generator | None = None,
) -> Tensor:
    """round(x / scale) * scale, in x's shape, dtype and device. `scale` is 1 by default, and broadcasts to x.

    Overflow and ±Inf saturate, NaN stays NaN, and -0 becomes 0 in a format without it. Gradients pass straight
    through. A `seed` makes the rounding stochastic. Block formats find their own scales, in blocks along `axis`;
    only nvfp4 takes a `scale`, which replaces its per-tensor one.
    """
    if seed is None and (result := launch.round_if_small(x, format, 1.0 if scale is None else scale)) is not None:
        return result
    format = get_format(format)
    _check_floats(x)
    if scale is not None:
        scale = checked_scale(scale, x)
    if format.block:
        if not isinstance(axis, Integral) or not -max(x.ndim, 1) <= axis < max(x.ndim, 1):
            raise ValueError(f"Axis {axis} does not exist in a tensor of shape {tuple(x.shape)}.")
        if isinstance(scale, Tensor) or (format.block_scale_format is None and scale not in (None, 1.0)):
            raise ValueError(f"{format.name} finds its own scale for each block; do not pass this one.")
    return simulate(x, format, scale, axis, None if seed is None else generator_for(seed, x.device))


def simulate(
    x: Tensor, format: Format, scale: float | Tensor | None, axis: int = -1, generator: torch.Generator | None = None
) -> Tensor:
    """`fake_quantize` without its checks, which would make a GPU wait."""
    if x.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(x, format, scale, axis, generator)
    if format.block and x.numel():
        return blocks.round_blocks(x, format, scale, axis, generator)
    if scale is None:
        scale = 1.0
    if generator is None:
        return launch.round_nearest(x, format, scale)
    return launch.round_stochastically(x, format, scale, generator)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *options: Any) -> Tensor:
        # Autograd forbids in-place changes to a view made in here, and block formats return one.
        return simulate(x, *options).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], None, None, None, None


def encode(x: Tensor, format: str | Format, scale: float | Tensor = 1.0, *, saturate: bool = True) -> Tensor:
    """The uint8 code of each round(x / scale). A narrower format's code takes the low bits.

    With `saturate=False`, overflow gives the format's Inf, or its NaN if it has only that. A NaN or an overflow
    that the format has no code for is an error.
    """
    format = _element_format(format)
    _check_floats(x)
    return codes_of(x, format, checked_scale(scale, x), saturate)


def codes_of(x: Tensor, format: Format, scale: float | Tensor, saturate: bool = True) -> Tensor:
    if launch.runs_in_numba(x):
        codes, failed = _encode_on_cpu(x, format, scale, saturate)
    elif launch.runs_in_triton(x):
        table = _code_table(format, saturate, x.device)
        codes, failed = launch.convert_on_gpu(x, torch.uint8, format, scale, table, saturate)
    else:
        scale, table = launch.scale_for(scale, x), _code_table(format, saturate, x.device)
        rounded = rule.round_to_grid(x.detach().to(scale.dtype) / scale, launch.grid_for(format, x, saturate))
        entries = table[(rounded.float().view(torch.int32) >> 16) & 0xFFFF]
        codes, failed = entries.to(torch.uint8), bool((entries == rule.NO_CODE).any())
    if failed:
        cause = "NaN" if x.isnan().any() else "overflow, and saturate is off"
        raise ValueError(f"{format.name} has no code for {cause}.")
    return codes


def decode(codes: Tensor, format: str | Format, scale: float | Tensor = 1.0) -> Tensor:
    """Each code's value times `scale`, in float32. A code that the format does not use is an error."""
    format = _element_format(format)
    if not isinstance(codes, Tensor) or codes.dtype != torch.uint8:
        raise ValueError(f"Codes must be a uint8 tensor, not {getattr(codes, 'dtype', type(codes).__name__)}.")
    _check_dense(codes)
    return values_of(codes, format, checked_scale(scale, codes))


def values_of(codes: Tensor, format: Format, scale: float | Tensor) -> Tensor:
    table = _value_table(format, codes.device)
    if launch.runs_in_numba(codes):
        values, failed = launch.convert_on_cpu(codes, torch.float32, format, scale, table if format.taper else None)
        if failed and not format.taper:  # perhaps only at Inf or NaN
            values, failed = launch.convert_on_cpu(codes, torch.float32, format, scale, table)
    elif launch.runs_in_triton(codes):
        values, failed = launch.convert_on_gpu(codes, torch.float32, format, scale, table)
    else:
        entries = table[codes.int()]
        values, failed = entries.view(torch.float32) * scale, bool((entries == rule.NO_CODE).any())
    if failed:
        unused = next(code for code in codes.unique().tolist() if table[code] == rule.NO_CODE)
        raise ValueError(f"{format.name} does not use the code {unused:#04x}.")
    return values


def _encode_on_cpu(x: Tensor, format: Format, scale: float | Tensor, saturate: bool) -> tuple[Tensor, bool]:
    """By arithmetic where the format and the data allow it, otherwise by the table."""
    if saturate and not format.taper:
        codes, failed = launch.convert_on_cpu(x, torch.uint8, format, scale)
        if not failed:
            return codes, False
    table, gaps = _byte_tables(format, saturate)
    codes = launch.convert_on_cpu(x, torch.uint8, format, scale, table, saturate)[0]
    if gaps is None or not x.numel():
        return codes, False
    return codes, bool(launch.convert_on_cpu(x, torch.uint8, format, scale, gaps, saturate)[0].max())


@cache
def _byte_tables(format: Format, saturate: bool) -> tuple[Tensor, Tensor | None]:
    """The code of each float whose low 16 bits are 0, and where there is none. The CPU looks bytes up much faster."""
    cpu, floats = torch.device("cpu"), torch.from_numpy(_TOP_HALVES)
    rounded = launch.convert_on_cpu(floats, torch.float32, format, 1.0, None, saturate)[0]
    table = _code_table(format, saturate, cpu).numpy()[rounded.numpy().view(np.uint32) >> 16]
    codes, gaps = (launch.lasting_tensor(part.astype(np.uint8), cpu) for part in (table, table == rule.NO_CODE))
    return codes, gaps if rule.NO_CODE in table else None


@cache
def _value_table(format: Format, device: torch.device) -> Tensor:
    """The float32 bits of each of the 256 codes."""
    table = np.full(256, rule.NO_CODE, np.int32)
    for code, value in enumerate(format.code_values):
        if value is not None:
            table[code] = np.float32(value).view(np.int32)
    return launch.lasting_tensor(table, device)


@cache
def _code_table(format: Format, saturate: bool, device: torch.device) -> Tensor:
    """The code of each rounded value, indexed by its top 16 bits, which hold all of a value this narrow."""
    values, table = _TOP_HALVES, np.full(1 << 16, rule.NO_CODE, np.int32)
    used = [(code, value) for code, value in enumerate(format.code_values) if value is not None]
    overflows = ~np.isnan(values) & (np.abs(np.nan_to_num(values)) > format.max) & (not saturate)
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
    return launch.lasting_tensor(table, device)


def _element_format(format: str | Format) -> Format:
    format = get_format(format)
    if format.block:
        raise ValueError(
            f"{format.name} needs a scale per block beside its codes. Use fake_quantize, or save_quantized for a model."
        )
    if format.bits > 8:
        raise ValueError(f"{format.name} has {format.bits}-bit codes, which do not fit uint8.")
    return format


def generator_for(seed: Any, device: torch.device) -> torch.Generator | None:
    if seed is None or isinstance(seed, torch.Generator):
        return seed
    if not isinstance(seed, Integral):
        raise ValueError(f"The seed must be an integer or a torch.Generator, not {seed!r}.")
    return torch.Generator(device).manual_seed(int(seed) % 2**64)


def _check_floats(x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in _FLOAT_TYPES:
        raise ValueError(
            f"Expected a float16, bfloat16, float32 or float64 tensor, not {getattr(x, 'dtype', type(x).__name__)}."
        )
    _check_dense(x)


def _check_dense(x: Tensor) -> None:
    if x.layout != torch.strided or x.is_nested:
        raise ValueError("Sparse and nested tensors are not supported; convert to a dense tensor.")


@lru_cache(maxsize=1024)
def _check_broadcast(own: torch.Size, full: torch.Size) -> None:
    if len(own) > len(full) or any(size not in (1, whole) for size, whole in zip(own[::-1], full[::-1], strict=False)):
        raise ValueError(f"A scale of shape {tuple(own)} does not broadcast to shape {tuple(full)}.")


def checked_scale(scale: Any, x: Tensor) -> float | Tensor:
    smallest, largest = _FLOAT64_RANGE if x.dtype is torch.float64 else _FLOAT32_RANGE
    if type(scale) is float and smallest <= scale <= largest:
        return scale
    if not isinstance(scale, (Tensor, Real)) or (isinstance(scale, Tensor) and scale.is_complex()):
        raise ValueError(f"A scale must be a real number or a tensor of them, not {type(scale).__name__}.")
    if isinstance(scale, Tensor) and scale.numel() != 1:
        _check_broadcast(scale.shape, x.shape)
        scale = launch.scale_for(scale.detach() if scale.requires_grad else scale, x)
        low, high = map(Tensor.item, scale.aminmax()) if scale.numel() else (1.0, 1.0)
    else:
        scale = low = high = float(scale.detach() if isinstance(scale, Tensor) else scale)
    if not (smallest <= low and high <= largest):
        culprit = high if smallest <= low else low
        raise ValueError(f"Scales must be positive and finite in {launch.arithmetic_type(x)}, but one is {culprit}.")
    return scale
