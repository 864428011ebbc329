"""How large a model is when it is saved."""

from torch import Tensor, nn

from ..runtime.applying import owned_parameters


def megabytes(model: nn.Module) -> float:
    """Of a float model's state dict, or of a quantized model with its weights at their true width."""
    tensors = {x.data_ptr(): x for x in model.state_dict().values() if isinstance(x, Tensor)}
    total = float(sum(x.nbytes for x in tensors.values()))
    plan = getattr(model, "quantlib_plan", None)
    for name, sites in owned_parameters(plan).items() if plan else ():
        parameter = model.get_parameter(name)
        total += sum(site.stored_bits for site in sites) / 8
        if sum(site.weights for site in sites) == parameter.numel():
            total -= parameter.nbytes
    for site in plan.sites if plan else ():
        total += sum(x.nbytes for x in (site.offset, site.smoothing, site.bias_shift) if x is not None)
    return total / 1e6


def float_bits(model: nn.Module) -> float:
    """Of a float model's weights."""
    return 8.0 * max(model.parameters(), key=Tensor.numel).element_size()
