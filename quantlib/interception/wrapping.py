"""Put code around one module's methods, in a way that follows the module through copies and pickles."""

import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

# Called as wrapper(module, method, *args, **kwargs), where `method` is what it wraps.
Wrapper = Callable[..., Any]


class Wrapped:
    """Takes the place of a method on one module.

    It refers to the module weakly, so that deleting a model frees its weights at once. For a caller that keeps only
    the method, as `quantize(...).forward(x)` does, it has the module's attributes to make it again from.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.name, self.wrappers = name, list[Wrapper]()
        self.own = module.__dict__.pop(name, None)  # what a user or another library has set on this instance
        self._reference, self._class, self._attributes = weakref.ref(module), type(module), dict(module.__dict__)

    def _module(self) -> nn.Module:
        if (module := self._reference()) is None:
            module = object.__new__(self._class)
            module.__dict__.update(self._attributes)
        return module

    def _method(self, module: nn.Module) -> Callable[..., Any]:
        return self.own or MethodType(getattr(self._class, self.name), module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self._method(module := self._module())
        for wrapper in self.wrappers:
            method = partial(wrapper, module, method)
        return method(*args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # for inspect.signature
        return self._method(self._module())

    @property
    def __code__(self) -> Any:  # torch.export reads it
        return self.__wrapped__.__code__

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_reference": self._module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_reference": weakref.ref(state["_reference"])}


def wrap(module: nn.Module, wrapper: Wrapper, method: str = "forward", *, innermost: bool = False) -> None:
    """Unless `innermost`, it goes around the wrappers that are already there."""
    if not isinstance(module.__dict__.get(method), Wrapped):
        module.__dict__[method] = Wrapped(module, method)
    wrappers = module.__dict__[method].wrappers
    wrappers.insert(0 if innermost else len(wrappers), wrapper)


def replace_outermost(module: nn.Module, wrapper: Wrapper) -> None:
    module.__dict__["forward"].wrappers[-1] = wrapper


def wrapped_methods(module: nn.Module) -> list[Wrapped]:
    return [value for value in module.__dict__.values() if isinstance(value, Wrapped)]


def own_forward(module: nn.Module) -> Any:
    """The `forward` that a user or another library has set on this instance, if any."""
    forward = module.__dict__.get("forward")
    return forward.own if isinstance(forward, Wrapped) else forward
