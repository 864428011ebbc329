"""Export a quantized model as ONNX, with QuantizeLinear and DequantizeLinear around each site."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..calibration.batches import arguments_of
from ..files import atomic
from ..interception.copying import independent_copy
from ..interception.dispatch import Watch
from ..interception.operations import Call
from ..interception.wrapping import wrapped_methods
from ..plan import Plan, Quantization, Site
from ..plan.matrices import along, from_matrix
from ..runtime.applying import layer_of, plan_of, sites_of
from ..runtime.routing import route
from ..runtime.simulate import Simulation
from ..targets import INT8_REDUCED, ONNX_TYPES
from . import onnx_graph
from .packed import stored_weight

OPSET = 21
_TYPE_NUMBERS = {torch.float8_e4m3fn: 17, torch.float8_e5m2: 19}  # in onnx.TensorProto
ADVICE = "Quantize with target='onnx', which keeps to what it can."
_MAX_BIAS = 2**30  # which leaves half of INT32 for the sum of products
_MAX_BYTES = 2**31 - 2**24  # of one protobuf message


def _obstacle(site: Site) -> str | None:
    sides = [side for side in (site.input, site.weight) if side]
    if foreign := [side.name for side in sides if side.grid.block or side.format not in ONNX_TYPES]:
        return foreign[0]
    if finer := [side.granularity for side in sides if side.granularity in ("token", "group")]:
        return f"scales per {finer[0]}"
    if site.seed is not None:
        return "stochastic rounding"
    if site.address.kind in ("activation", "unseen"):
        return "an extra site" if site.weight is None else "never seen in calibration"
    is_per_channel = sides[-1].granularity == "channel"
    if is_per_channel and site.address.kind == "conv_transpose" and site.groups > 1:
        return "per-channel scales in a grouped transposed convolution"
    is_refined = is_per_channel or site.codes is not None or site.smoothing is not None
    return "more than one scale for a shared or computed weight" if is_refined and not site.owns_weight else None


def _check(plan: Plan) -> None:
    if blocked := [f"{site.layer} ({obstacle})" for site in plan.sites if (obstacle := _obstacle(site))]:
        more = f" and {len(blocked) - 12} more" if len(blocked) > 12 else ""
        raise ValueError(f"ONNX cannot express these layers: {', '.join(blocked[:12])}{more}. {ADVICE}")
    if find_spec("onnxscript") is None:
        raise ValueError("ONNX export needs an extra: pip install 'quantlib-fp8[onnx]'")


def _node(name: str, inputs: tuple[Tensor, ...], dtype: torch.dtype, **attributes: int) -> Tensor:
    return torch.onnx.ops.symbolic(name, inputs, dict(attributes), dtype=dtype, shape=inputs[0].shape, version=OPSET)


class _Constants:
    """One side's scale and zero point, made before tracing so that they become initializers."""

    def __init__(self, how: Quantization, axis: int = 0, offset_integers: bool = False) -> None:
        self.dtype = getattr(torch, ONNX_TYPES[how.format])
        self.scale = torch.as_tensor(how.scale, dtype=torch.float32).clone()
        self.attributes = {"axis": axis} if self.scale.ndim else {}
        limits = torch.finfo(self.dtype) if self.dtype.is_floating_point else torch.iinfo(self.dtype)
        is_narrower = how.format.min > limits.min
        self.limit = float(self.scale * how.format.max) if is_narrower and not self.scale.ndim else None
        self.offset = 128 if offset_integers and self.dtype == torch.int8 else 0
        self.dtype = torch.uint8 if self.offset else self.dtype
        zero_point = torch.as_tensor(self.offset if how.zero_point is None else how.zero_point)
        # Given an FP8 zero point, ONNX Runtime drops a ReLU that comes before the QuantizeLinear.
        self.zero = (
            () if self.dtype.is_floating_point else (zero_point.expand(self.scale.shape).to(self.dtype).contiguous(),)
        )

    def _node(self, name: str, x: Tensor, dtype: torch.dtype, **attributes: int) -> Tensor:
        return _node(name, (x, self.scale, *self.zero), dtype, **self.attributes | attributes)

    def stored(self, codes: Tensor) -> Tensor:
        return (codes + self.offset).contiguous().view(self.dtype)

    def decode(self, codes: Tensor) -> Tensor:
        return self._node("DequantizeLinear", codes, torch.float32)

    def round(self, x: Tensor) -> Tensor:
        clipped = x if self.limit is None else x.clamp(-self.limit, self.limit)
        named_type = {} if self.zero else {"output_dtype": _TYPE_NUMBERS[self.dtype]}
        return self.decode(self._node("QuantizeLinear", clipped, self.dtype, **named_type))


class _Emitter(Simulation):
    """A back end that writes a site's nodes."""

    def __init__(self, site: Site, model: nn.Module, offset_weights: bool, is_fused: bool) -> None:
        super().__init__(site, None)
        self.left = site.input and _Constants(site.input)
        # A linear layer's weight is stored as MatMul takes it, or a Transpose would keep the runtime from fusing it.
        self.is_transposed = site.address.kind == "linear" and site.owns_weight
        axis = int(site.address.kind == "conv_transpose" or self.is_transposed)
        self.right = site.weight and _Constants(site.weight, axis, offset_weights)
        self.result = site.output and _Constants(site.output)
        self.offset = None if site.offset is None or site.smoothing is None else site.offset / site.smoothing
        self.codes = None
        self.keeps_bias_apart = not self._bias_fits_int32(layer := layer_of(model, site))
        self.whole_bias = self._in_int32(layer.bias) if is_fused and not self.keeps_bias_apart else None
        if self.right and site.owns_weight and site.address.parameter:
            shape = site.address.weight_in(model.get_parameter(site.address.parameter)).shape
            codes = from_matrix(stored_weight(model, site).codes, site.address.kind, shape)
            self.codes = self.right.stored(codes.T if self.is_transposed else codes)

    def _bias_fits_int32(self, layer: Any) -> bool:
        """ONNX Runtime turns a layer's bias into INT32, in units of the product of the two scales."""
        if layer is None or not (self.left and self.right):
            return False
        return layer.bias is None or bool((layer.bias.abs() < _MAX_BIAS * self.left.scale * self.right.scale).all())

    def _in_int32(self, bias: Tensor | None) -> tuple[Tensor, Tensor] | None:
        """With its scales."""
        if bias is None or not (self.left and self.left.zero and self.right and self.right.zero):
            return None
        unit = (self.left.scale * self.right.scale).expand(len(bias)).contiguous()
        return (bias.detach() / unit).round().int(), unit

    def round_input(self, x: Tensor, axis: int) -> Tensor:
        if self.site.smoothing is not None:
            x = x / along(self.site.smoothing, axis)
        if self.left is None:
            return x
        if self.offset is None:
            return self.left.round(x)
        return self.left.round(x - along(self.offset, axis)) + along(self.offset, axis)

    def run_call(self, call: Call) -> Tensor:
        x, weight = self.round_input(call.input, call.channel_axis), call.weight
        if self.right:
            weight = self.right.round(weight) if self.codes is None else self.right.decode(self.codes)
            weight = weight.t() if self.is_transposed else weight
        return self.finished(self._run(call, x, weight), call.channel_axis)

    def round_output(self, output: Tensor) -> Tensor:
        assert self.result is not None
        return self.result.round(output)

    def _run(self, call: Call, x: Tensor, weight: Tensor) -> Tensor:
        bias = call.arguments.get("bias")
        if self.whole_bias and (call.kind == "conv" or x.ndim == 2):  # MatMul has no bias
            call.arguments["bias"] = _node("DequantizeLinear", self.whole_bias, torch.float32, axis=0)
            return call.run(x, weight)
        if not self.keeps_bias_apart or bias is None or bias.ndim != 1 or "beta" in call.arguments:
            return call.run(x, weight)
        call.arguments["bias"] = torch.zeros_like(bias)
        return call.run(x, weight) - along(-bias, call.channel_axis)  # an Add would be fused into the layer again


def _may_overflow(site: Site) -> bool:
    """In ONNX Runtime's kernels for signed weights. Those of a depthwise convolution widen before they add."""
    return not (site.weight is None or site.weight.format == INT8_REDUCED or (site.is_depthwise and site.output))


def export_onnx(quantized: nn.Module, example: Any, path: str | Path, *, signed_weights: bool = False) -> None:
    """`example` is one batch, as for `calibrate`. The batch axis stays free, and so does the length of token inputs.

    INT8 weights beyond ±64 are stored as UINT8 around 128, because ONNX Runtime's faster, signed kernels overflow on
    x86 processors without VNNI. `signed_weights` stores them as INT8 all the same, as does `target="tensorrt"`.
    """
    _check(plan := plan_of(quantized))
    model = independent_copy(quantized).cpu()
    if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        raise ValueError("ONNX export needs a float32 model.")
    for method in (method for module in model.modules() for method in wrapped_methods(module)):
        method.wrappers = [own for own in method.wrappers if not isinstance(own, Simulation | Watch)]
    sites = [own.site.to(torch.device("cpu")) for own in sites_of(model).values()]
    target = plan.recipe.get("target")
    is_signed = signed_weights or target == "tensorrt"
    emitters = [_Emitter(site, model, not is_signed and _may_overflow(site), target == "onnx") for site in sites]
    route(model, emitters, {address: _Constants(how).round for address, how in plan.sums.items()})
    args, kwargs = tree_map(lambda x: x.cpu() if isinstance(x, Tensor) else x, arguments_of(example))
    shapes = torch.export.ShapesCollection()
    for x in torch.utils._pytree.tree_leaves((args, kwargs)):
        if isinstance(x, Tensor):
            shapes[x] = dict.fromkeys(range(min(x.ndim, 1 if x.is_floating_point() else 2)), torch.export.Dim.AUTO)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        free_axes = shapes.dynamic_shapes(model, args, kwargs)
        try:
            program = torch.onnx.export(
                model, args, kwargs=kwargs, dynamic_shapes=free_axes, opset_version=OPSET, verbose=False
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ValueError(f"torch.onnx.export cannot export this model: {cause}") from error
    assert program is not None
    onnx_graph.prepare_for_fusing(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    tensors = [value.const_value for value in program.model.graph.initializers.values()]
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > _MAX_BYTES:
        raise ValueError("The model is over 2 GB, which one ONNX file cannot hold. Use save_quantized.")
    with atomic(Path(path)) as draft:
        draft.write_bytes(program.model_proto.SerializeToString())
