"""What ONNX Runtime needs before it runs a layer on integers: a rounded output, and an INT32 bias."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..calibration import Calibration
from ..calibration.batches import limited
from ..calibration.flows import Flow, find_flows
from ..plan import Address, Quantization, Site
from ..plan.quantization import scale_from
from ..recipes import Recipe
from ..targets import INT8, INT8_REDUCED, has_integer_kernels
from .candidates import input_candidates
from .scale_rules import Operand
from .selectors import tensor_error

_LARGEST_BIAS = 2**29  # in units of the sum, which leaves most of INT32 to the products


@dataclass(frozen=True)
class Ties:
    """A tensor is rounded once, where it is made. The layers that read it take it as it is."""

    outputs: Mapping[Address, Quantization] = field(default_factory=dict)
    inputs: Mapping[Address, Quantization] = field(default_factory=dict)

    @property
    def sums(self) -> dict[Address, Quantization]:
        return {address: how for address, how in self.outputs.items() if address.kind == "sum"}


def for_site(recipe: Recipe, site: Site) -> Recipe:
    """A restricted recipe, less what ONNX cannot express at this site."""
    if not site.owns_weight:
        recipe = replace(recipe, per_channel=False, smoothing=False, compensation=False)
    if site.address.kind == "conv_transpose" and site.groups > 1:
        recipe = replace(recipe, per_channel=False)
    if site.address.kind == "conv" and has_integer_kernels(recipe):  # its input is rounded where it is made
        recipe = replace(recipe, smoothing=False)
    if site.is_depthwise and recipe.weight_formats == (INT8_REDUCED,):
        recipe = replace(recipe, weight_candidates=(INT8,))  # these kernels widen before they add
    return recipe


def _quantization(flow: Flow, recipe: Recipe) -> Quantization:
    operand = Operand(flow.distribution())
    if recipe.input_scale == "guarded_clip":  # headroom costs too much where a sum is rounded again in each block
        recipe = replace(recipe, input_scale="clip")
    how = min(input_candidates(operand, recipe), key=lambda own: tensor_error(operand, own))
    if flow.bounds[1] == torch.inf:
        return how
    # Saturation then does the work of ReLU6. One step down, since the product is rounded.
    widest = scale_from(torch.tensor(flow.bounds[1]), how.format).nextafter(torch.tensor(0.0))
    return replace(how, scale=min(how.scale, float(widest)))  # type: ignore[type-var]


def ties_of(calibration: Calibration, recipes: Mapping[str, Recipe], batches: Iterable[Any] | None) -> Ties:
    """`recipes` are each layer's, restricted."""
    fused = {calibration.sites[layer].site.address: own for layer, own in recipes.items() if has_integer_kernels(own)}
    sources = {address: own for address, own in fused.items() if address.kind == "conv"}
    if not sources or (watcher := calibration.watcher) is None:
        return Ties()
    if batches is None:
        raise ValueError("target=onnx reads the data again, for the convolutions' outputs: pass batches= to select.")
    found = find_flows(watcher, sources, calibration.folds, limited(batches, watcher.feed.samples))
    usual = next(iter(sources.values()))
    outputs = {address: _quantization(flow, sources.get(address, usual)) for address, flow in found.flows.items()}
    sole_feeders = {address: next(iter(own)) for address, own in found.feeders.items() if len(own) == 1}
    inputs = {address: outputs[feeder] for address, feeder in sole_feeders.items() if feeder and address in fused}
    return Ties(outputs, inputs)


def with_room_for_bias(weight: Quantization, input: Quantization, bias: Tensor) -> Quantization:
    """A channel whose weights are all but 0 takes a coarser scale, in whose units its bias fits."""
    if weight.granularity != "channel" or weight.is_asymmetric:
        return weight
    least = bias.abs().float().cpu() / (_LARGEST_BIAS * input.scale)  # type: ignore[operator]
    return replace(weight, scale=least.maximum(weight.scale))  # type: ignore[arg-type]


def with_whole_bias(site: Site, bias: Tensor | None) -> Site:
    """With the shift that makes its bias a whole number of the sum's units."""
    if (bias is None and site.bias_shift is None) or not (site.input and site.weight):
        return site
    own, shift = (torch.zeros(site.outputs) if x is None else x.float().cpu() for x in (bias, site.bias_shift))
    unit = torch.as_tensor(site.weight.scale) * site.input.scale  # type: ignore[operator]
    return replace(site, bias_shift=((own + shift) / unit).round() * unit - own)
