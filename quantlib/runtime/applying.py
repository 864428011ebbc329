"""Turn a float model and a plan into a quantized model."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import unknown
from ..interception.copying import independent_copy
from ..interception.folding import fold
from ..interception.modules import (
    close_fast_paths,
    eager,
    fingerprint,
    holder,
    is_gpt2_linear,
    join_names,
    set_parameter,
    standard_kind,
)
from ..interception.wrapping import wrap
from ..mac import Unit
from ..memory import release_freed
from ..plan import Plan, QuantizedWeight, Site
from ..plan.matrices import unsmoothed
from . import floats, layout
from .integer import IntegerKernels
from .mac_unit import MacUnit
from .routing import route
from .simulate import Simulation
from .tensor_cores import TensorCores

# The fastest first. By default each site takes the first that supports it.
BACKENDS: dict[str, type[Simulation]] = {"integer": IntegerKernels, "tensor_cores": TensorCores, "simulate": Simulation}
_RELEASE_BYTES = 1 << 26
Backend = str | Unit | None  # a unit stands for the mac back end with that unit
Weights = Mapping[str, QuantizedWeight]  # by layer


def layer_of(model: nn.Module, site: Site) -> Any:
    """The module that is the site and nothing more, if there is one."""
    if site.address.kind == "activation":
        return model.get_submodule(site.callers[0])
    if not site.owns_weight or len(site.callers) > 1 or site.address.parameter != join_names(site.callers[0], "weight"):
        return None
    module = model.get_submodule(site.callers[0])
    return module if standard_kind(module) or is_gpt2_linear(module) else None


def owned_parameters(plan: Plan) -> dict[str, list[Site]]:
    """Each parameter that is rounded where it is stored, with the sites that share it out."""
    by_parameter = defaultdict(list)
    for site in plan.sites:
        if site.owns_weight and site.weight and site.address.parameter:
            by_parameter[site.address.parameter].append(site)
    return by_parameter


def _round_weights(model: nn.Module, plan: Plan, stored: Weights) -> Weights:
    weights, replaced = {}, 0
    for name, sites in owned_parameters(plan).items():
        parameter = model.get_parameter(name).detach()
        values = parameter.clone() if sites[0].address.rows else torch.empty_like(parameter)
        for site in sites:
            weight = stored.get(site.layer) or site.quantize_weight(site.matrix_in(parameter))
            if weight.codes.shape != site.matrix_in(parameter).shape:
                raise ValueError(f"layer {site.layer!r} has another shape")
            matrix = weight.to(parameter.device).matrix(parameter.dtype)
            site.set_matrix(values, unsmoothed(matrix, site.smoothing))
            weights[site.layer] = weight.to("cpu")
        set_parameter(*holder(model, name), values)
        if (replaced := replaced + values.nbytes) > _RELEASE_BYTES:
            replaced = 0
            release_freed()
    return weights


def _lowered(site: Site, layer: Any, weight: QuantizedWeight | None, backend: Backend) -> Simulation:
    kind: Any = next((own for own in BACKENDS.values() if own.supports(site, layer)), Simulation)
    if backend == "mac" or isinstance(backend, Unit):
        if site.address.kind != "activation":
            MacUnit.check(site, layer)
            kind = partial(MacUnit, unit=backend if isinstance(backend, Unit) else Unit())
    elif backend is not None and not (kind := BACKENDS[backend]).supports(site, layer):
        raise ValueError(f"The {backend} back end cannot run layer {site.layer!r}.")
    if site.bias_shift is not None and layer is not None and standard_kind(layer):
        shift = site.bias_shift.to(layer.weight.device)
        set_parameter(layer, "bias", shift if layer.bias is None else layer.bias + shift)
        site = replace(site, bias_shift=None)
    return kind(site, weight)


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise ValueError(
        "save_pretrained would write a model whose inputs are not quantized. "
        "Use ql.export_compressed_tensors(model, folder), or ql.save_quantized(model, path)."
    )


@torch.inference_mode(False)
@torch.no_grad()
def rebuild(model: nn.Module, plan: Plan, backend: Backend = None, stored: Weights | None = None) -> nn.Module:
    """Change `model` in place, without writing to any of its tensors. `stored` weights replace its own."""
    layers = {site.layer: layer_of(model, site) for site in plan.sites}
    fold(model.eval(), plan.folds)
    weights = _round_weights(model, plan, stored or {})
    sites = {site.layer: _lowered(site, layers[site.layer], weights.get(site.layer), backend) for site in plan.sites}
    for name, site in sites.items():
        if layers[name] is not None:
            wrap(layers[name], site, innermost=True)  # a back end need not call what it wraps
    floats.speed_up(model, plan.channels_last)
    sums = {address: how.round for address, how in plan.sums.items()}
    route(model, [site for name, site in sites.items() if layers[name] is None], sums)
    if plan.sites:
        close_fast_paths(model)
    if plan.channels_last:
        layout.keep_layout_inside(model)
    for module in model.modules() if plan.sites or plan.folds else ():
        if hasattr(type(module), "save_pretrained"):
            wrap(module, _refuse_to_save, "save_pretrained")
    model.__dict__.update(quantlib_plan=plan, quantlib_sites=sites)
    return model


def plan_of(quantized: nn.Module) -> Plan:
    """The plan that a quantized model was made with."""
    if (plan := getattr(quantized, "quantlib_plan", None)) is None:
        raise ValueError("This model is not quantized: pass the result of apply() or quantize().")
    return plan


def sites_of(quantized: Any) -> Mapping[str, Simulation]:
    """What runs each of a quantized model's sites, by layer."""
    plan_of(quantized)
    return quantized.quantlib_sites


def check_backend(backend: Backend) -> None:
    if backend not in (None, "mac", *BACKENDS) and not isinstance(backend, Unit):
        raise unknown("back end", backend, (*BACKENDS, "mac"))


def check_plan(plan: Plan) -> None:
    if not isinstance(plan, Plan):
        raise ValueError(f"Expected a Plan, from select() or Plan.load(), not {type(plan).__name__}.")


def check_fingerprint(plan: Plan, of_model: str) -> None:
    if plan.fingerprint != of_model:
        raise ValueError("The plan is for another model, or other weights or dtype: their fingerprints differ.")


def apply(model: nn.Module, plan: Plan, *, inplace: bool = False, backend: Backend = None) -> nn.Module:
    """A quantized model in evaluation mode, called exactly like `model`. Unless `inplace`, the two share nothing."""
    model = eager(model)
    check_backend(backend)
    check_plan(plan)
    check_fingerprint(plan, fingerprint(model))
    return rebuild(model if inplace else independent_copy(model), plan, backend)
