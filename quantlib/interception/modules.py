"""Identify eager modules, and replace their parameters."""

from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from .wrapping import own_forward, wrapped_methods

STANDARD_KINDS: dict[type[nn.Module], str] = {
    nn.Linear: "linear",
    **dict.fromkeys([nn.Conv1d, nn.Conv2d, nn.Conv3d], "conv"),
    **dict.fromkeys([nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d], "conv_transpose"),
}


def standard_kind(module: nn.Module) -> str | None:
    """The kind of a module that is sure to do nothing but torch's own linear layer or convolution."""
    if own_forward(module) is not None or not isinstance(module._parameters.get("weight"), nn.Parameter):
        return None
    for standard, kind in STANDARD_KINDS.items():
        methods = [name for name in ("forward", "_conv_forward") if hasattr(standard, name)]
        if isinstance(module, standard) and all(
            getattr(type(module), name) is getattr(standard, name) for name in methods
        ):
            return kind
    return None


def is_gpt2_linear(module: nn.Module) -> bool:
    """transformers' Conv1D, which is a linear layer whose weight is stored transposed."""
    is_its_class = type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
    return is_its_class and own_forward(module) is None


def linear_weight(layer: Any) -> Tensor:
    """As (outputs, inputs), of a Linear or of GPT-2's Conv1D."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()


def eager(model: nn.Module) -> nn.Module:
    """The float model itself, from under torch.compile's wrapper."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"Expected an nn.Module, not {type(model).__name__}.")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError(f"{name or 'The model'} is TorchScript, whose layers cannot be seen. Use the eager model.")
        if wrapped_methods(module):
            raise ValueError("This model is already quantized. Start from the float model.")
    return getattr(model, "_orig_mod", model)


def close_fast_paths(model: nn.Module) -> None:
    """torch's fused encoder reads its layers' weights without calling the layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0


def join_names(*names: str) -> str:
    """A dotted path. The model's own name is empty."""
    return ".".join(filter(None, names))


def ancestors(name: str) -> list[str]:
    """The modules above a module or a parameter, from the model down."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def holder(model: nn.Module, parameter: str) -> tuple[nn.Module, str]:
    """The module that has this parameter, and its name there."""
    path, _, name = parameter.rpartition(".")
    return model.get_submodule(path), name


def set_parameter(module: nn.Module, name: str, values: Tensor) -> None:
    """A new Parameter, so that whatever is tied to the old one keeps it."""
    like: Any = getattr(module, name) if getattr(module, name) is not None else module.weight
    setattr(module, name, nn.Parameter(values.detach().to(like.dtype), like.requires_grad))


def model_type_of(model: nn.Module) -> str:
    """The architecture's name in transformers, or else nothing."""
    return str(getattr(getattr(model, "config", None), "model_type", ""))


def fingerprint(model: nn.Module, load: Callable[[str], Tensor] | None = None) -> str:
    """A digest of the state dict. It is the same on every device. `load` gives the tensors on the meta device."""
    digest = xxhash.xxh3_64()
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor):
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            tensor = load(name) if load and tensor.is_meta else tensor
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device. Load the whole model into memory.")
            if tensor.numel():
                digest.update(tensor.to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
