"""Convert between floats and a format's values or codes."""

import json
import math
from functools import cache, lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..formats import Format, get_format
from . import portable
from .constants import arithmetic_type, scale_for
from .devices import kernels_for

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_FLOAT32_RANGE = (2.0**-149, float(np.finfo(np.float32).max))
_FLOAT64_RANGE = (math.ulp(0), float(np.finfo(np.float64).max))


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
    format = get_format(format)
    _check_floats(x)
    if scale is not None:
        scale = checked_scale(scale, x)
    if format.block:
        if not isinstance(axis, Integral) or not -max(x.ndim, 1) <= axis < max(x.ndim, 1):
            raise ValueError(f"Axis {axis} does not exist in a tensor of shape {tuple(x.shape)}.")
        if isinstance(scale, Tensor) or (format.block_scale_format is None and scale not in (None, 1.0)):
            raise ValueError(f"{format.name} finds its own scale for each block; do not pass this one.")
    return simulate(x, format, scale, axis, generator_for(seed, x.device))


def simulate(
    x: Tensor, format: Format, scale: float | Tensor | None, axis: int = -1, generator: torch.Generator | None = None
) -> Tensor:
    """`fake_quantize` without its checks, which would make a GPU wait."""
    if torch.compiler.is_dynamo_compiling() and generator is None:
        scales = None if scale is None else scale_for(scale, x)
        return _simulate_operator(x, format.definition, scales, axis)
    if x.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(x, format, scale, axis, generator)
    if format.block and x.numel():
        if generator is None:
            return kernels_for(x, format).round_blocks(x, format, scale, axis)
        return portable.round_blocks(x, format, scale, axis, generator)
    if scale is None:
        scale = 1.0
    if generator is None:
        return kernels_for(x, format).round_nearest(x, format, scale)
    return portable.round_stochastically(x, format, scale, generator)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *options: Any) -> Tensor:
        # Autograd forbids in-place changes to a view made in here, and block formats return one.
        return simulate(x, *options).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], None, None, None, None


@torch.library.custom_op("quantlib::simulate", mutates_args=())
def _simulate_operator(x: Tensor, definition: str, scale: Tensor | None, axis: int) -> Tensor:
    """What torch.compile calls, since its own arithmetic may fuse a division and move a tie."""
    result = simulate(x.detach(), _format_of(definition), scale, axis)
    return result if result.stride() == x.stride() else torch.empty_like(x).copy_(result)


_simulate_operator.register_fake(lambda x, *_: torch.empty_like(x))
_simulate_operator.register_autograd(lambda _, gradient: (gradient, None, None, None))
_format_of = cache(lambda definition: Format.from_data(json.loads(definition)))


def encode(x: Tensor, format: str | Format, scale: float | Tensor = 1.0, *, saturate: bool = True) -> Tensor:
    """The uint8 code of each round(x / scale). A narrower format's code takes the low bits.

    With `saturate=False`, overflow gives the format's Inf, or its NaN if it has only that. A NaN or an overflow
    that the format has no code for is an error.
    """
    format = _element_format(format)
    _check_floats(x)
    if not (saturate or format.follows_rule):
        raise ValueError(f"{format.name} is a table of values, in which nothing overflows. Leave saturate on.")
    return codes_of(x, format, checked_scale(scale, x), saturate)


def codes_of(x: Tensor, format: Format, scale: float | Tensor, saturate: bool = True) -> Tensor:
    """`encode` without its checks. Codes of more than 8 bits come as int32."""
    codes, failed = kernels_for(x, format, for_codes=True).encode(x, format, scale, saturate)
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
    """`decode` without its checks."""
    values, failed = kernels_for(codes, format, for_codes=True).decode(codes, format, scale)
    if failed:
        used = {code for code, value in enumerate(format.code_values) if value is not None}
        unused = min(set(codes.unique().tolist()) - used)
        raise ValueError(f"{format.name} does not use the code {unused:#04x}.")
    return values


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
        scale = scale_for(scale.detach() if scale.requires_grad else scale, x)
        low, high = map(Tensor.item, scale.aminmax()) if scale.numel() else (1.0, 1.0)
    else:
        scale = low = high = float(scale.detach() if isinstance(scale, Tensor) else scale)
    if not (smallest <= low and high <= largest):
        culprit = high if smallest <= low else low
        raise ValueError(f"Scales must be positive and finite in {arithmetic_type(x)}, but one is {culprit}.")
    return scale
