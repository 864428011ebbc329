"""A quantized model as one safetensors file, with each weight at its true width."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..files import atomic
from ..interception.copying import independent_copy
from ..interception.modules import eager, holder
from ..plan import Plan, QuantizedWeight, Site, storage
from ..plan.migrations import VERSION, migrated_model
from ..plan.packing import in_memory
from ..plan.schema import READ_ERRORS
from ..runtime.applying import Backend, check_backend, owned_parameters, plan_of, rebuild, sites_of


def stored_weight(quantized: nn.Module, site: Site) -> QuantizedWeight:
    """The codes of a site that owns its weight, which must still be what the model computes with."""
    weight = sites_of(quantized)[site.layer].weight
    assert weight is not None and site.address.parameter is not None
    matrix = site.matrix_in(quantized.get_parameter(site.address.parameter).detach()).cpu()
    if found := site.codes_in(matrix, weight):
        return found
    raise ValueError(f"The weight of layer {site.layer!r} has left its {weight.how.name} grid since it was quantized.")


def _as_json(name: str, value: Any) -> Any:
    try:
        if json.loads(json.dumps(value)) == value:
            return value
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} in the state dict is neither a tensor nor JSON data, so safetensors cannot hold it.")


def save_quantized(quantized: nn.Module, path: str | Path) -> None:
    """Write the plan, the codes of each weight that it rounds, and the model's other tensors as they are."""
    plan, writer, state = plan_of(quantized), storage.Writer(), quantized.state_dict()
    numbers, weights, packed_types = {site.layer: number for number, site in enumerate(plan.sites)}, {}, {}
    for name, sites in owned_parameters(plan).items():
        for site in sites:
            weights[site.layer] = writer.weight(stored_weight(quantized, site), f"sites.{numbers[site.layer]}")
        if sum(site.address.weight_in(state[name]).numel() for site in sites) == state[name].numel():
            packed_types[name] = str(state.pop(name).dtype).removeprefix("torch.")
    extra = {name: _as_json(name, state.pop(name)) for name, x in list(state.items()) if not isinstance(x, Tensor)}
    first_names: dict[tuple[object, ...], str] = {}
    names = {name: first_names.setdefault(identity_of(x), name) for name, x in state.items()}
    data, tensors = plan.to_data()
    tensors = {name: in_memory(x) for name, x in tensors.items()}
    tensors |= writer.tensors | {f"state.{name}": state[name] for name in names.values()}
    header = {"quantlib_packed": VERSION, "plan": data, "formats": writer.definitions(), "weights": weights}
    header |= {"packed": packed_types, "state": names, "extra": extra}
    with atomic(Path(path)) as draft:
        safetensors.torch.save_file(
            dict(_apart(tensors)), draft, {"quantlib": json.dumps(header, separators=(",", ":"))}
        )


def identity_of(x: Tensor) -> tuple[object, ...]:
    """Equal for tied tensors."""
    return x.data_ptr(), x.shape, x.stride(), x.dtype


def _apart(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """safetensors writes each straight from its memory, which no other may share."""
    seen = set()
    for name, x in tensors.items():
        memory = x.untyped_storage().data_ptr()
        yield name, x.clone(memory_format=torch.contiguous_format) if memory in seen else x.contiguous()
        seen.add(memory)


def load_quantized(model: nn.Module, path: str | Path, *, backend: Backend = None) -> nn.Module:
    """The saved model. `model` gives the architecture and the device; its own weights are not used or changed."""
    check_backend(backend)
    model = independent_copy(eager(model))
    try:
        with safetensors.safe_open(path, "pt") as file:
            if "quantlib" not in (file.metadata() or {}):
                raise ValueError("save_quantized did not write it")
            header = migrated_model(json.loads(file.metadata()["quantlib"]))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        plan, reader = Plan.from_data(header["plan"], tensors), storage.Reader(header["formats"], tensors)
        weights = {layer: reader.weight(data) for layer, data in header["weights"].items()}
        state = {name: tensors[f"state.{first}"] for name, first in header["state"].items()}
    except READ_ERRORS as error:
        raise ValueError(f"Cannot read the quantized model {path}: {error}") from error
    try:
        device = _make_room(model, header["packed"])
        rebuild(model, plan, backend, weights)
        state = {name: x.to(device) for name, x in state.items()} | header["extra"]
        model.load_state_dict(state | {name: model.get_parameter(name) for name in header["packed"]}, assign=True)
    except (AttributeError, RuntimeError, ValueError, StopIteration) as error:
        raise ValueError(f"{path} is for another architecture: {' '.join(str(error).split())[:200]}") from error
    if empty := [name for name, x in model.named_buffers() if x.is_meta]:
        raise ValueError(
            f"{empty[0]} is on the meta device, and no state dict holds it. "
            "Build the model with real buffers, as accelerate.init_empty_weights() does."
        )
    return model


@torch.inference_mode(False)
def _make_room(model: nn.Module, packed_types: Mapping[str, str]) -> torch.device:
    """Give each stored tensor memory, and each packed weight the type that it was saved in. Returns their device."""
    device = next(model.parameters()).device
    device = torch.device("cpu") if device.type == "meta" else device
    for name, x in model.state_dict(keep_vars=True).items():
        if name in packed_types or (isinstance(x, Tensor) and x.is_meta):
            dtype = getattr(torch, packed_types[name]) if name in packed_types else x.dtype
            empty = torch.zeros(x.shape, dtype=dtype, device=device)
            setattr(
                *holder(model, name), nn.Parameter(empty, x.requires_grad) if isinstance(x, nn.Parameter) else empty
            )
    return device
