"""Copy, identify and patch eager modules."""

import copy
import io
import threading
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

_UNCOPYABLE = (io.IOBase, type(threading.Lock()), type(threading.RLock()))


class Forward:
    """Takes the place of one module's `forward`. Unlike a closure, it follows the module through copies and pickles."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.replaced = module, module.__dict__.get("forward")
        module.forward = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> Any:  # torch.export reads it
        return self.__wrapped__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def own_forward(module: nn.Module) -> Any:
    """The `forward` that a user or another library has set on this instance, if any."""
    forward = module.__dict__.get("forward")
    while isinstance(forward, Forward):
        forward = forward.replaced
    return forward


def eager(model: nn.Module) -> nn.Module:
    """The float model itself, from under torch.compile's wrapper."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"Expected an nn.Module, not {type(model).__name__}.")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError(f"{name or 'The model'} is TorchScript, whose layers cannot be seen. Use the eager model.")
        if isinstance(module.__dict__.get("forward"), Forward):
            raise ValueError("This model is already quantized. Start from the float model.")
    return getattr(model, "_orig_mod", model)


def light_copy(model: nn.Module) -> nn.Module:
    """New modules, buffers and Parameter objects, on the same parameter memory."""
    memo: dict[int, Any] = {id(old): nn.Parameter(old.detach(), old.requires_grad) for old in model.parameters()}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, (Tensor, *_UNCOPYABLE)):
                memo.setdefault(id(value), value)
            elif type(value) is OrderedDict and not value:  # a module's dozen tables of hooks take deepcopy longest
                memo[id(value)] = OrderedDict()
    try:
        return copy.deepcopy(model, memo)
    except TypeError as error:
        raise ValueError(f"The model holds something that cannot be copied: {error}.") from error


def close_fast_paths(model: nn.Module) -> None:
    """torch's fused encoder reads its layers' weights without calling the layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0


def holder(model: nn.Module, parameter: str) -> tuple[nn.Module, str]:
    """The module that has this parameter, and its name there."""
    path, _, name = parameter.rpartition(".")
    return model.get_submodule(path), name


def set_parameter(module: nn.Module, name: str, values: Tensor) -> None:
    """A new Parameter, so that whatever shares the old one keeps it."""
    like: Any = getattr(module, name) if getattr(module, name) is not None else module.weight
    setattr(module, name, nn.Parameter(values.detach().to(like.dtype), like.requires_grad))


def fingerprint(model: nn.Module) -> str:
    """A digest of the state dict. It is the same on every device."""
    digest = xxhash.xxh3_64()
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor):
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device. Load the whole model into memory.")
            if tensor.numel():
                digest.update(tensor.to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
