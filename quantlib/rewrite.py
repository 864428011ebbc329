"""Turn a float model and a plan into a quantized model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any, tree_map

from .calibration import calibrate
from .folding import fold, is_channels_last, use_channels_last
from .formats import Format
from .interception import Attached, Frame, Handler
from .launch import runs_in_numba
from .modules import Forward, close_fast_paths, eager, fingerprint, holder, light_copy, set_parameter
from .operations import Call, from_matrix, is_gpt2_linear, standard_kind, to_matrix
from .plan import Place, Plan, Site
from .recipes import Recipe, get_recipe
from .rounding import along, effective_matrix, round_input, scale_from, site_input
from .selection import select

_PLAN_ATTRIBUTE = "quantlib_plan"
_CACHED_ELEMENTS = 1 << 17


class Quantizer:
    """A site at run time. It is no module, so it adds nothing to the state dict and no cast can touch its scales."""

    def __init__(self, site: Site) -> None:
        self.site, self.calls = site, 0

    def on(self, device: torch.device) -> Site:
        vectors = {
            name: x for name in ("offset", "smoothing", "bias_shift") if (x := getattr(self.site, name)) is not None
        }
        if any(x.device != device for x in vectors.values()):
            with torch.inference_mode(False):
                self.site = replace(self.site, **{name: x.to(device) for name, x in vectors.items()})
        return self.site

    def seed(self) -> int | None:
        if self.site.seed is None:
            return None
        self.calls += 1
        return self.site.seed + self.calls * 0x9E3779B1

    def input(self, x: Tensor, axis: int) -> Tensor:
        site = self.site if self.site.smoothing is None else self.on(x.device)
        return site_input(site, x, axis, self.seed())

    def multiply(self, call: Call) -> Tensor:
        site, weight = self.on(call.input.device), call.weight
        assert site.weight is not None
        if call.kind == "product":
            weight = round_input(weight, site.weight, -2, None, self.seed())
        elif not site.owns_weight:
            is_computed = not isinstance(weight, nn.Parameter) and not isinstance(weight._base, nn.Parameter)
            if site.place.kind == "unseen" and is_computed and site.weight.scale is not None:
                # Its range may be far from that of the parameter, which is all that the plan knew.
                scale = float(scale_from(weight.detach().abs().max(), site.weight.format))
                site = replace(site, weight=replace(site.weight, scale=scale))
            matrix = effective_matrix(site, to_matrix(weight, call.kind, call.groups))
            weight = from_matrix(matrix, call.kind, weight.shape).to(weight.dtype)
        return self.corrected(call.run(self.input(call.input, call.channel_axis), weight), call)

    def corrected(self, output: Tensor, call: Call) -> Tensor:
        if self.site.bias_shift is None:
            return output
        return output + along(self.site.bias_shift.to(output.dtype), call.channel_axis)


class QuantizedInput(Forward):
    """All that a standard module needs, once its weight is rounded."""

    def __init__(self, module: nn.Module, quantizer: Quantizer, axis: int) -> None:
        super().__init__(module)
        self.quantizer, self.axis = quantizer, axis

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        rounded = self.quantizer.input(input, self.axis)
        return self.__wrapped__(
            input.copy_(rounded) if getattr(self.module, "inplace", False) else rounded, *args, **kwargs
        )


class _QuantizedGpt2Input(QuantizedInput):
    """Cheaper than a Router, which sees every call that the layer makes. This layer names its input `x`."""

    def __call__(self, x: Tensor) -> Any:  # type: ignore[override]
        return super().__call__(x)


class Router(Handler):
    """Quantizes the sites that one module calls as functions."""

    def __init__(self, model: nn.Module, quantizers: list[Quantizer]) -> None:
        self.quantizers = {quantizer.site.place: quantizer for quantizer in quantizers}
        self.holders = {place.parameter: holder(model, place.parameter) for place in self.quantizers if place.parameter}
        self.opens_attention = any(place.kind == "product" for place in self.quantizers)

    def parameter_name(self, tensor: Tensor) -> str | None:
        return next(
            (name for name, (module, own) in self.holders.items() if module._parameters.get(own) is tensor), None
        )

    def multiply(self, frame: Frame, place: Place, call: Call) -> Tensor:
        quantizer = self.quantizers.get(place)
        if quantizer is None and (place.parameter or (call.kind != "product" and place.ordinal == 0)):
            quantizer = self.quantizers.get(Place("unseen", place.parameter or f"{frame.name}.weight".lstrip(".")))
        return quantizer.multiply(call) if quantizer else call.run(call.input, call.weight)


def _contiguous(image: Tensor) -> Tensor:
    """torch reads a channels-last tensor once per channel. A few rows at a time, those reads hit the cache."""
    if not runs_in_numba(image) or image.requires_grad:
        return image.contiguous()
    result = torch.empty_like(image, memory_format=torch.contiguous_format)
    height = max(_CACHED_ELEMENTS * image.shape[2] // image.numel(), 1)
    for target, source in zip(result.split(height, 2), image.split(height, 2), strict=True):
        target.copy_(source)
    return result


class _UsualLayout(Forward):
    """Hands back outputs that the caller can `view` as before."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.__wrapped__(*args, **kwargs)
        if not tree_any(is_channels_last, output):
            return output
        return tree_map(lambda x: _contiguous(x) if is_channels_last(x) else x, output)


def _sole_module(model: nn.Module, site: Site) -> nn.Module | None:
    """The module that alone calls the site, on a weight of its own."""
    is_alone = site.owns_weight and len(site.callers) == 1
    is_own = is_alone and site.place.parameter == f"{site.callers[0]}.weight".lstrip(".")
    return model.get_submodule(site.callers[0]) if is_own else None


def standard_module(model: nn.Module, site: Site) -> Any:
    """The module of torch's that is the site and nothing more, if there is one."""
    if site.place.kind == "activation":
        return model.get_submodule(site.callers[0])
    return module if (module := _sole_module(model, site)) is not None and standard_kind(module) else None


def owned_weights(plan: Plan) -> dict[str, list[Site]]:
    """Each parameter that is rounded where it is stored, with the sites that share it out."""
    by_parameter = defaultdict(list)
    for site in plan.sites:
        if site.owns_weight and site.place.parameter:
            by_parameter[site.place.parameter].append(site)
    return by_parameter


def _round_weights(model: nn.Module, plan: Plan) -> None:
    for name, sites in owned_weights(plan).items():
        parameter = model.get_parameter(name).detach()
        values = parameter.clone() if sites[0].place.rows else torch.empty_like(parameter)
        for site in sites:
            site.set_matrix(values, effective_matrix(site, site.matrix_in(parameter)))
        set_parameter(*holder(model, name), values)


def route(model: nn.Module, quantizers: Iterable[Quantizer]) -> None:
    """Catch these sites' calls inside the modules that make them."""
    routed, modules = defaultdict(list), dict(model.named_modules())
    for quantizer in quantizers:
        for caller in quantizer.site.callers:
            routed[caller].append(quantizer)
    has_nesting = any(modules[caller]._modules for caller in routed)
    for name, module in modules.items():
        if name in routed or has_nesting:
            Attached(module, name, Router(model, routed[name]) if name in routed else None)


@torch.inference_mode(False)
@torch.no_grad()
def rebuild(model: nn.Module, plan: Plan, round_weights: bool = True) -> nn.Module:
    """Change `model` in place, without writing to any of its tensors."""
    fold(model.eval(), plan.folds)
    if round_weights:
        _round_weights(model, plan)
    functional_sites = []
    for site in plan.sites:
        if (standard := standard_module(model, site)) is not None:
            if site.bias_shift is not None:
                shift = site.bias_shift.to(standard.weight.device)
                set_parameter(standard, "bias", shift if standard.bias is None else standard.bias + shift)
            QuantizedInput(standard, Quantizer(site), 1 - standard.weight.ndim if site.weight else -1)
        elif (own := _sole_module(model, site)) is not None and is_gpt2_linear(own) and site.bias_shift is None:
            _QuantizedGpt2Input(own, Quantizer(site), -1)
        else:
            functional_sites.append(site)
    route(model, map(Quantizer, functional_sites))
    if plan.sites:
        close_fast_paths(model)
    if plan.channels_last:
        use_channels_last(model)
        _UsualLayout(model)
    model.__dict__[_PLAN_ATTRIBUTE] = plan
    return model


def plan_of(quantized: nn.Module) -> Plan:
    """The plan that a quantized model was made with."""
    if (plan := getattr(quantized, _PLAN_ATTRIBUTE, None)) is None:
        raise ValueError("This model is not quantized: pass the result of apply() or quantize().")
    return plan


def apply(model: nn.Module, plan: Plan, *, inplace: bool = False) -> nn.Module:
    """A quantized model in evaluation mode, called exactly like `model`, whose unchanged parameters it shares."""
    model = eager(model)
    if not isinstance(plan, Plan):
        raise ValueError(f"Expected a Plan, from select() or Plan.load(), not {type(plan).__name__}.")
    if fingerprint(model) != plan.fingerprint:
        raise ValueError("The plan is for another model, or other weights or dtype: their fingerprints differ.")
    with torch.inference_mode(False):
        return rebuild(model if inplace else light_copy(model), plan)


def quantize(
    model: nn.Module,
    batches: Iterable[Any] | None,
    recipe: str | Format | Recipe = "all_mixed",
    *,
    inplace: bool = False,
    **options: Any,
) -> nn.Module:
    """`calibrate`, `select` and `apply` in one, with the options of all three."""
    feeding = {name: options.pop(name) for name in ("forward", "mask", "samples", "rows", "fold") if name in options}
    recipe = get_recipe(recipe, **options)
    if recipe.search == "exhaustive" and isinstance(batches, Iterator):
        raise ValueError("The exhaustive search reads the data twice: pass a list or a DataLoader, not an iterator.")
    plan = select(calibrate(model, batches, seed=recipe.seed, scope=recipe.scope, **feeding), recipe, batches=batches)
    return apply(model, plan, inplace=inplace)
