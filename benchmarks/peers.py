"""Other libraries' casts, each as a function of a float32 tensor and a 0-d tensor that holds its scale."""

import re
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

import quantlib as ql

Cast = Callable[[Tensor, Tensor], Tensor]

_TORCH_TYPES = {"e5m2": torch.float8_e5m2, "e4m3fn": torch.float8_e4m3fn}
_ML_DTYPES = {
    **{name: f"float8_{name}" for name in ("e5m2", "e4m3", "e3m4", "e4m3fn")},
    **{"e3m2fn": "float6_e3m2fn", "e2m3fn": "float6_e2m3fn", "e2m1fn": "float4_e2m1fn"},
}


def _torch(format: ql.Format) -> Cast | None:
    low, high, dtype = format.min, format.max, _TORCH_TYPES.get(format.name)
    if format.is_integer:
        return lambda x, scale: (x / scale).round_().clamp_(low, high).mul_(scale)
    if dtype is None:
        return None
    return lambda x, scale: (x / scale).clamp_(low, high).to(dtype).float().mul_(scale)


def _torch_fake_quantize(format: ql.Format) -> Cast | None:
    limits = int(format.min), int(format.max)
    if not format.is_integer:
        return None
    return lambda x, scale: torch.fake_quantize_per_tensor_affine(x, scale.item(), 0, *limits)


def _modelopt(format: ql.Format) -> Cast | None:
    """The functions beneath its TensorQuantizer module, which only adds overhead."""
    if format.name not in ("int8", "e4m3fn"):
        return None
    from modelopt.torch.quantization import tensor_quant

    high = format.max
    if format.is_integer:
        return lambda x, scale: tensor_quant.fake_tensor_quant(x, scale * high)
    return lambda x, scale: tensor_quant.scaled_e4m3_impl(x, scale * high)


def _brevitas(format: ql.Format) -> Cast | None:
    """Its core quantizers, without the proxies and QuantTensor around them."""
    widths = re.fullmatch(r"e(\d)m(\d)(fn)?", format.name)
    if not (widths or format.is_integer):
        return None
    from brevitas.core.function_wrapper import Identity
    from brevitas.core.quant import IntQuant
    from brevitas.nn import QuantIdentity
    from brevitas.quant.float_base import FloatActBase

    if widths is None:
        integers = IntQuant(narrow_range=format.min < 0, signed=format.min < 0, input_view_impl=Identity())
        zero, bits = torch.tensor(0.0), torch.tensor(float(format.bits))
        return lambda x, scale: integers(scale, zero, bits, x)
    exponent_bits, mantissa_bits = int(widths[1]), int(widths[2])
    layer = QuantIdentity(
        FloatActBase,
        bit_width=format.bits,
        exponent_bit_width=exponent_bits,
        mantissa_bit_width=mantissa_bits,
        exponent_bias=2 ** (exponent_bits - 1) - 1,
        saturating=True,
        scaling_per_output_channel=False,
    )
    floats, low, high = layer.act_quant.fused_activation_quant_proxy.tensor_quant.eval(), format.min, format.max
    return lambda x, scale: floats.quantize(x, scale)[0].clamp_(low, high).mul_(scale)


def _through_numpy(format: ql.Format, dtype: Any) -> Cast:
    low, high = np.float32(format.min), np.float32(format.max)

    def cast(x: Tensor, scale: Tensor) -> Tensor:
        factor = np.float32(scale.item())
        scaled = x.numpy() / factor
        narrow = scaled.clip(low, high, out=scaled).astype(dtype)
        np.copyto(scaled, narrow, casting="unsafe")
        return torch.from_numpy(np.multiply(scaled, factor, out=scaled))

    return cast


def _ml_dtypes(format: ql.Format) -> Cast | None:
    import ml_dtypes

    return _through_numpy(format, getattr(ml_dtypes, _ML_DTYPES[format.name])) if format.name in _ML_DTYPES else None


def _en_dtypes(format: ql.Format) -> Cast | None:
    import en_dtypes

    return _through_numpy(format, en_dtypes.hifloat8) if format.name == "hif8" else None


def _compiled(build: Callable[[ql.Format], Cast | None]) -> Callable[[ql.Format], Cast | None]:
    # Every format's cast has the same code object, so together they would pass the default limit.
    torch._dynamo.config.recompile_limit = 256
    return lambda format: (cast := build(format)) and torch.compile(cast)


_ON_ANY_DEVICE = {
    "PyTorch": _torch,
    "PyTorch fake_quantize": _torch_fake_quantize,
    "PyTorch, compiled": _compiled(_torch),
    "ModelOpt": _modelopt,
    "Brevitas": _brevitas,
    "Brevitas, compiled": _compiled(_brevitas),
}
_ON_CPU = {"ml_dtypes": _ml_dtypes, "en-dtypes": _en_dtypes}


@cache
def casts(name: str, device: str = "cpu") -> dict[str, Cast]:
    """The installed peers that have this element format, by name. Run them with gradients off."""
    format, found = ql.get_format(name), {}
    for peer, build in (_ON_ANY_DEVICE | (_ON_CPU if device == "cpu" else {})).items():
        try:
            with torch.device(device):
                cast = None if format.block else build(format)
            if cast:
                found[peer] = cast
        except ModuleNotFoundError as error:
            warnings.warn(f"{peer} is left out: {error}. Install the `bench` extra.", stacklevel=2)
    return found


def checked_casts(name: str, x: Tensor, scale: Tensor) -> dict[str, Cast]:
    """`casts`, after checking that each gives our values on x.

    Some peers multiply by the scale's reciprocal, so only a scale that is a power of two is sure to agree.
    """
    expected, found = ql.fake_quantize(x, name, scale), casts(name, x.device.type)
    for peer, cast in found.items():
        with torch.no_grad():
            if wrong := int((cast(x, scale) != expected).sum()):
                raise ValueError(f"{peer} differs from fake_quantize in {name} on {wrong} of {x.numel()} elements.")
    return found
