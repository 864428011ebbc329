"""Our quantizations in the words and the tensors of compressed-tensors, and the plans that vLLM would misread."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import vllm
from ..interception.modules import model_type_of
from ..plan import Plan, Quantization, QuantizedWeight, Site
from ..plan.packing import encode_scales, pack_bits
from ..plan.quantization import name_of

_ADVICE = "Quantize with target='vllm', which keeps to what it loads."
_FLOAT_LAYOUTS = {
    "e4m3fn": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 9)}


def _layout(input: Quantization | None, weight: Quantization) -> str:
    return _FLOAT_LAYOUTS.get(weight.name, "int-quantized" if input else "pack-quantized")


def _arguments(how: Quantization, is_input: bool) -> dict[str, Any]:
    """Its QuantizationArgs."""
    arguments = {
        "num_bits": how.format.bits,
        "type": "int" if how.format.is_integer else "float",
        "symmetric": not how.is_asymmetric,
        "strategy": how.granularity,
        "group_size": how.group_size or None,
        "dynamic": is_input and how.scale is None,
    }
    if how.name == "nvfp4":
        return arguments | {"strategy": "tensor_group", "dynamic": is_input and "local", "scale_dtype": "float8_e4m3fn"}
    return arguments | {"scale_dtype": "uint8"} if how.grid.block else arguments


def _scheme(site: Site) -> dict[str, Any]:
    assert site.weight is not None
    return {
        "format": _layout(site.input, site.weight),
        "weights": _arguments(site.weight, is_input=False),
        "input_activations": site.input and _arguments(site.input, is_input=True),
    }


def config(plan: Plan, linear_layers: list[str]) -> dict[str, Any]:
    from compressed_tensors.quantization import QuantizationConfig

    layers, cached = ([site for site in plan.sites if site.address.kind == kind] for kind in ("linear", "product"))
    targets = defaultdict(list)
    for site in layers:
        targets[json.dumps(_scheme(site))].append(site.layer)
    groups = [
        json.loads(scheme) | {"targets": names if len(targets) > 1 else ["Linear"]} for scheme, names in targets.items()
    ]
    layouts = {group["format"] for group in groups}
    quantized = {site.layer for site in layers}
    data = {
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": [name for name in linear_layers if name not in quantized],
        "kv_cache_scheme": next((_arguments(site.weight, is_input=True) for site in cached if site.weight), None),
    }
    return QuantizationConfig.model_validate(data).model_dump(mode="json")


def scales(how: Quantization, dtype: torch.dtype) -> Tensor:
    """One for the tensor, or a row for each output channel."""
    if not isinstance(how.scale, Tensor):
        return torch.tensor([how.scale], dtype=dtype)
    if not how.grid.block:
        return (how.scale[0] if how.group_size else how.scale[:, None]).to(dtype)
    return encode_scales(how)[0].view(torch.float8_e4m3fn if how.name == "nvfp4" else torch.uint8)


def tensors(input: Quantization | None, weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    """One layer's, by name."""
    how, codes = weight.how, weight.codes[0]
    found = {"weight_scale": scales(how, dtype)}
    if input and input.scale is not None:
        found["input_scale"] = scales(input, dtype)
    for name, side in (("weight", how), ("input", input)):
        if side and side.tensor_scale:
            found[f"{name}_global_scale"] = torch.tensor([1 / side.tensor_scale])  # it divides
    if _layout(input, how) == "pack-quantized":
        return found | _packed_integers(codes, how)
    if how.format.bits == 4:
        return found | {"weight_packed": pack_bits(codes, 4).view(len(codes), -1)}
    return found | {"weight": codes.contiguous().view(torch.int8 if how.format.is_integer else torch.float8_e4m3fn)}


def _packed_integers(codes: Tensor, how: Quantization) -> dict[str, Tensor]:
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    bits, half = how.format.bits, 2 ** (how.format.bits - 1)

    def signed(unsigned: Tensor) -> Tensor:
        return (unsigned.to(torch.int16) - half).to(torch.int8)

    levels = signed(codes if how.is_asymmetric else codes ^ half)
    found = {"weight_packed": pack_to_int32(levels, bits), "weight_shape": torch.tensor(codes.shape)}
    if isinstance(how.zero_point, Tensor):
        found["weight_zero_point"] = pack_to_int32(signed(how.zero_point.view(len(codes), -1)), bits, packed_dim=0)
    return found


def _layer_obstacles(site: Site) -> Iterator[str]:
    input, weight = site.input, site.weight
    if not site.is_plain_linear or weight is None or site.seed is not None or site.output:
        yield "it is not an nn.Linear with rounded weights of its own"
        return
    is_integer = weight.name in _INTEGERS and weight.name.startswith("u") == weight.is_asymmetric
    if not (is_integer or weight.name in _FLOAT_LAYOUTS):
        yield f"it has {weight.name} weights"
    if input and (input.name != weight.name or input.is_asymmetric or (is_integer and weight.name != "int8")):
        yield f"it has {input.name} inputs with {weight.name} weights"
    if input and (input.scale_format == "e8m0" or (input.name == "nvfp4" and not input.tensor_scale)):
        yield f"it finds the scales of {input.name} inputs by another rule"
    if weight.group_size and site.reduction % weight.group_size:
        yield f"groups of {weight.group_size} do not divide its {site.reduction} inputs"
    has_groups = weight.group_size and not weight.grid.block
    if has_groups and (input or not is_integer or weight.group_size not in vllm.GROUP_SIZES):
        yield "groups are for weight-only integers, in sizes of 32, 64 or 128"
    if is_integer and not input and weight.granularity == "tensor":
        yield "weight-only integers need a scale per channel or per group"


def _shared(site: Site | None) -> object:
    """What the layers of one matrix must agree in."""
    if site is None:
        return None
    sides = [side for side in (site.input, site.weight) if side]
    single_scales = [(None if isinstance(side.scale, Tensor) else side.scale, side.tensor_scale) for side in sides]
    return _scheme(site), single_scales, site.smoothing is None or site.smoothing.tolist()


def _obstacles(plan: Plan, model: nn.Module) -> Iterator[tuple[str, str]]:
    layers = {site.layer: site for site in plan.sites if site.address.kind != "product"}
    for site in layers.values():
        yield from ((site.layer, obstacle) for obstacle in _layer_obstacles(site))
        module, source = model.get_submodule(site.layer), vllm.smoothing_source(site.layer, model_type_of(model))
        if module is model.get_output_embeddings():  # type: ignore[operator]
            yield site.layer, "the head must stay in float"
        if plan.recipe.get("target") != "vllm" and (site.smoothing is not None or site.bias_shift is not None):
            yield site.layer, "it has smoothing or a corrected bias"
        if site.smoothing is not None and source is None:
            yield site.layer, "no layer before it can take its smoothing"
    for names in vllm.fused_sets([*layers, *plan.skipped]):
        first, *others = (_shared(layers.get(name)) for name in names)
        if any(other != first for other in others):
            yield names[0], f"it becomes one matrix with {names[1]}, so they must share their scheme and single scales"
    cached = [site for site in plan.sites if site.address.kind == "product"]
    for site in cached:
        if site.input or name_of(site.weight) != "e4m3fn" or "kv_cache" not in plan.recipe.get("scope", ()):
            yield site.layer, "of attention, only the KV cache can be quantized, and only to e4m3fn"
    if cached and (left := [layer for layer in plan.skipped if ".product" in layer and "attn" in layer]):
        yield left[0], "the KV cache must be quantized in every layer or in none"


def check(plan: Plan, model: nn.Module) -> None:
    if not any(site.address.kind == "linear" for site in plan.sites):
        raise ValueError("The plan quantizes no linear layer, so there is nothing to export.")
    for layer, obstacle in _obstacles(plan, model):
        raise ValueError(f"vLLM cannot load layer {layer!r}: {obstacle}. {_ADVICE}")
