"""The `tensor_cores` back end: on a GPU, multiply the formats' own values, and apply the scales to the sums.

An 8-bit format's values are exact in bfloat16 and TF32, which those values times a scale are not.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import codecs
from ..codecs.constants import scale_for
from ..codecs.devices import is_plain
from ..formats import Format
from ..interception.modules import linear_weight
from ..interception.operations import Call, is_dense
from ..plan import QuantizedWeight, Site
from ..plan.matrices import along, from_matrix, to_matrix
from ..plan.products import needs_gradients
from .prepared import Prepared
from .simulate import Simulation

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# The product of any two of these values is a normal float32, and a sum of many cannot overflow.
_SAFE_RANGE = (2.0**-48, 2.0**48)


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


@dataclass(eq=False)
class Factors:
    """A weight, split into its codes and what multiplies each output channel's sum."""

    weight: QuantizedWeight
    shape: torch.Size
    geometry: Geometry | None  # of a convolution
    scales: Tensor  # the weight's, times the input's if that is static
    packed: dict[object, Any] = field(default_factory=dict)  # in each form that a kernel has wanted

    def values(self) -> Tensor:
        """Unscaled, in the layer's shape."""
        return from_matrix(self.weight.to(self.scales.device).unscaled(), "conv", self.shape)

    def pack[T](self, form: object, make: Callable[[], T]) -> T:
        if form not in self.packed:
            self.packed[form] = make()
        return self.packed[form]


@cache
def _fits_bfloat16(format: Format) -> bool:
    values = format.values()
    is_in_range = _SAFE_RANGE[0] <= format.min_step and max(format.max, -format.min) <= _SAFE_RANGE[1]
    return is_in_range and values.bfloat16().float().equal(values)


def _sums(values: Tensor, weight: Tensor, geometry: Geometry | None) -> Tensor:
    """These two operators take their precision as an argument, where the others read it from the process."""
    if geometry is None:
        rows = values.reshape(-1, values.shape[-1]).bfloat16()
        return torch.mm(rows, weight.T, out_dtype=torch.float32).view(*values.shape[:-1], -1)
    stride, padding, dilation, groups = geometry
    if values.ndim == 3:
        flat = Geometry((1, *stride), (0, *padding), (1, *dilation), groups)
        return _sums(values[:, :, None], weight[:, :, None], flat)[:, :, 0]
    return torch.cudnn_convolution(values, weight, padding, stride, dilation, groups, False, False, True)


@cache
def _has_tensor_cores(device: torch.device) -> bool:
    """From Ampere on, and only if they give the exact sums of some bytes."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    image = (torch.arange(32 * 8 * 8, device=device) * 37 % 256).view(1, 32, 8, 8).float()
    weight = (torch.arange(32 * 32 * 9, device=device) * 53 % 255 - 127).view(32, 32, 3, 3).float()
    rows, matrix = image.view(64, 32), weight.view(-1, 32)
    products = _sums(rows, matrix.bfloat16(), None), _sums(image, weight, Geometry((1, 1), (0, 0), (1, 1), 1))
    exact = rows.double() @ matrix.double().T, torch.conv2d(image.double(), weight.double())
    return all(own.double().allclose(theirs, 0, 0.5) for own, theirs in zip(products, exact, strict=True))


class TensorCores(Simulation):
    """Where it has no kernel for a call, as on another device or under a tracer, it simulates."""

    def __init__(self, site: Site, weight: QuantizedWeight | None) -> None:
        super().__init__(site, weight)
        self._factors = Prepared[Factors | None]()

    @classmethod
    def supports(cls, site: Site, layer: Any) -> bool:
        return cls.has_factors(site, layer) and all(
            own and _fits_bfloat16(own.grid) for own in (site.input, site.weight)
        )

    @classmethod
    def has_factors(cls, site: Site, layer: Any) -> bool:
        """Whether its scales can wait until after the sums."""
        if not (site.owns_weight and site.input and site.weight) or site.seed is not None:
            return False
        is_convolution = site.address.kind == "conv" and layer is not None
        if is_convolution and (layer.padding_mode != "zeros" or isinstance(layer.padding, str)):
            return False
        is_static = site.input.scale is not None
        has_row_scales = site.input.granularity == "token" and not site.input.is_asymmetric and not is_convolution
        return (
            (is_convolution or site.address.kind == "linear")
            and (is_static or has_row_scales)
            and site.weight.granularity != "group"
        )

    def run_layer(self, layer: Any, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        simulate = partial(super().run_layer, layer, forward, x, *args, **kwargs)
        if args or kwargs or torch.compiler.is_compiling():
            return self.otherwise(simulate)
        if self.site.address.kind == "linear":
            return self._run(x, linear_weight(layer), layer.bias, None, simulate)
        return self._run(x, layer.weight, layer.bias, layer, simulate)

    def run_call(self, call: Call) -> Tensor:
        simulate = partial(super().run_call, call)
        is_linear = call.arguments.keys() <= {"input", "weight", "bias"}
        if not (is_linear or call.arguments.keys() <= {"input", "other", "mat2"}):
            return self.otherwise(simulate)
        return self._run(call.input, call.weight, call.arguments.get("bias"), None, simulate)

    def _run(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, convolution: Any, simulate: Callable[[], Tensor]
    ) -> Tensor:
        if not (self._suits(x, weight, bias) and self.has_kernels(x)):
            return self.otherwise(simulate)
        with torch.no_grad():
            factors = self._factors.get(weight, partial(self._factor, weight, convolution))
            output = None if factors is None else self._output(x, factors, bias, convolution)
        if output is None:
            return self.otherwise(simulate)
        if not needs_gradients(x, weight, bias):
            return output
        simulated = simulate()  # its gradient, with the kernel's values
        simulated.detach().copy_(output)
        return simulated

    def otherwise(self, simulate: Callable[[], Tensor]) -> Tensor:
        """For a call that it has no kernel for."""
        return simulate()

    def _suits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """A bad input goes to torch's own layer, for its error."""
        if not (is_plain(x) and is_dense(x) and is_plain(weight) and x.numel()):
            return False
        has_usual_types = x.dtype == weight.dtype and x.dtype in _FLOAT_TYPES and x.device == weight.device
        has_rank = x.ndim >= 1 if weight.ndim == 2 else weight.ndim - x.ndim in (0, 1)
        has_channels = has_rank and x.shape[1 - weight.ndim] == weight.shape[1] * self.site.groups
        has_usual_bias = bias is None or bias.shape == weight.shape[:1]
        return has_usual_types and has_channels and has_usual_bias and not torch.is_autocast_enabled(x.device.type)

    def _factor(self, weight: Tensor, convolution: Any) -> Factors | None:
        """None once the weight has left its grid, as it does in fine-tuning."""
        site = self._on(weight)
        assert self.weight is not None and site.input is not None
        if (stored := site.codes_in(to_matrix(weight.detach(), "conv", site.groups), self.weight)) is None:
            return None
        scales = torch.as_tensor(stored.how.scale, dtype=torch.float32).expand(len(weight)) * (site.input.scale or 1.0)
        geometry = convolution and Geometry(*(getattr(convolution, name) for name in Geometry._fields))
        return Factors(stored, weight.shape, geometry, scales.to(weight.device))

    def _output(self, x: Tensor, factors: Factors, bias: Tensor | None, convolution: Any) -> Tensor | None:
        site, axis, dtype = self._on(x), 1 - len(factors.shape), x.dtype
        assert site.input is not None
        if convolution and x.ndim < len(factors.shape):
            output = self._output(x[None], factors, bias, convolution)
            return None if output is None else output[0].contiguous()
        bias = None if bias is None else bias.float()
        smoothing = None if site.smoothing is None else along(site.smoothing, axis)
        if site.input.scale is None:
            x = x if smoothing is None else x / smoothing
            row_scales = site.input.measure(x)[0]
            if (output := self.product(x, row_scales, factors, None)) is not None:
                output = (
                    output.mul_(row_scales) if bias is None else torch.addcmul(bias, output, row_scales, out=output)
                )
        else:
            scale = site.input.scale if smoothing is None else smoothing * site.input.scale
            output = self.product(x if site.offset is None else x - along(site.offset, axis), scale, factors, bias)
        if output is None:
            return None
        if site.offset is not None:  # it reaches every pixel but the padding
            image = along(site.offset, axis).to(dtype).expand(1, *x.shape[1:])
            output += convolution._conv_forward(image, convolution.weight, None)
        return self.finished(output.to(dtype), axis)

    def has_kernels(self, x: Tensor) -> bool:
        return x.is_cuda and bool(torch.backends.cudnn.enabled) and _has_tensor_cores(x.device)

    def product(self, x: Tensor, scale: float | Tensor, factors: Factors, bias: Tensor | None) -> Tensor | None:
        """round(x / scale) times the weight's values, times `factors.scales`, plus the bias, in float32."""
        assert self.site.input is not None
        sums = self.sums(codecs.simulate(x.float() / scale_for(scale, x), self.site.input.grid, None), factors)
        axis = 1 - len(factors.shape)
        scales = along(factors.scales, axis)
        return sums * scales if bias is None else torch.addcmul(along(bias, axis), sums, scales)

    def sums(self, values: Tensor, factors: Factors) -> Tensor:
        dtype = torch.float32 if factors.geometry else torch.bfloat16
        weight = factors.pack(dtype, lambda: factors.values().to(dtype).contiguous())
        return _sums(values, weight, factors.geometry)
