"""How large a model is when it is saved."""

from typing import Any

from torch import Tensor, nn

from ..plan import Plan
from ..runtime.applying import owned_parameters


def megabytes(model: nn.Module, plan: Plan | None = None) -> float:
    """Of a model's state dict, with the weights that its own plan, or else `plan`, rounds at their true width."""
    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    plan, total = getattr(model, "quantlib_plan", plan), 0.0
    for name, sites in owned_parameters(plan).items() if plan else ():
        total += sum(site.stored_bits for site in sites) / 8
        if sum(site.weights for site in sites) == state[name].numel():
            del state[name]
    for norm in plan.folds.values() if plan else ():
        state = {name: x for name, x in state.items() if name.rpartition(".")[0] != norm}
    for convolution in plan.folds if plan else ():
        if f"{convolution}.bias" not in state:  # folding gives it one
            layer: Any = model.get_submodule(convolution)
            total += layer.out_channels * layer.weight.element_size()
    total += sum({id(x) if x.is_meta else x.data_ptr(): x.nbytes for x in state.values()}.values())
    for site in plan.sites if plan else ():
        total += sum(x.nbytes for x in (site.offset, site.smoothing, site.bias_shift) if x is not None)
    return total / 1e6


def float_bits(model: nn.Module) -> float:
    """Of a float model's weights."""
    return 8.0 * max(model.parameters(), key=Tensor.numel).element_size()
