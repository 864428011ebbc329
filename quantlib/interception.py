"""See each multiplication that a model makes, and which module makes it, without tracing."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from . import operations
from .modules import Forward
from .operations import Call
from .plan import Place


class Handler:
    """Decides what becomes of the operations of the modules that it is attached to."""

    opens_attention = False

    def parameter_name(self, tensor: Tensor) -> str | None:
        raise NotImplementedError

    def multiply(self, frame: "Frame", place: Place, call: Call) -> Tensor:
        return call.run(call.input, call.weight)

    def other(self, frame: "Frame", func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def module(self, frame: "Frame", forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return forward(*args, **kwargs)


@dataclass
class Frame:
    """One call of a module."""

    name: str | None  # None outside every module
    handler: Handler | None
    is_watched: bool = False
    time_first: bool = False
    calls: Counter[str] = field(default_factory=Counter)


class _Current(threading.local):
    frame = Frame(None, None)


_current = _Current()


@contextmanager
def entered(name: str | None, handler: Handler | None) -> Iterator[Frame]:
    outer = _current.frame
    _current.frame = Frame(name, handler, outer.is_watched or handler is not None)
    try:
        with _Dispatcher() if handler and not outer.is_watched else nullcontext():
            yield _current.frame
    finally:
        _current.frame = outer


class Attached(Forward):
    """Sends a module's own operations to `handler`. With None, it only keeps them from its caller's handler."""

    def __init__(self, module: nn.Module, name: str, handler: Handler | None) -> None:
        super().__init__(module)
        self.name, self.handler = name, handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.handler is None and not _current.frame.is_watched:
            return self.__wrapped__(*args, **kwargs)
        with entered(self.name, self.handler) as frame:
            if self.handler is None:
                return self.__wrapped__(*args, **kwargs)
            return self.handler.module(frame, self.__wrapped__, args, kwargs)


def _without_dispatch(function: Any) -> FunctionType:
    """One of torch's Python functions, made to run its body where it would hand the whole call to a mode."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


_multi_head_attention = _without_dispatch(functional.multi_head_attention_forward)


class _Dispatcher(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        frame, kwargs = _current.frame, kwargs or {}
        if (handler := frame.handler) is None:
            return func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            # With `value` as another object, the three projections stay apart however the layer is called.
            args = (*args[:2], args[2].view_as(args[2]), *args[3:]) if len(args) > 2 else args
            frame.time_first = True
            try:
                with self:
                    return _multi_head_attention(*args, **kwargs)
            finally:
                frame.time_first = False
        if func is functional.scaled_dot_product_attention:
            if handler.opens_attention:
                return operations.attention(partial(_multiply, frame, handler), *args, **kwargs)
            frame.calls["product"] += 2
        elif func is torch._grouped_mm and (args[0].ndim, args[1].ndim) == (2, 3):
            return operations.grouped_product(partial(_multiply, frame, handler), *args, **kwargs)
        return _dispatch(frame, handler, func, args, kwargs)


def _multiply(frame: Frame, handler: Handler, left: Tensor, right: Tensor) -> Tensor:
    return _dispatch(frame, handler, torch.matmul, (left, right), {})


def _dispatch(frame: Frame, handler: Handler, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func not in operations.SIGNATURES or (call := operations.parse(func, args, kwargs)) is None:
        return handler.other(frame, func, args, kwargs)
    counter = "product" if call.kind == "product" else "layer"
    frame.calls[counter] += 1
    weighted = call.as_linear() if call.kind == "product" and call.weight.ndim == 2 else call
    if place := _locate(handler, weighted):
        return handler.multiply(frame, place, weighted)
    if call.kind == "product" and call.input.ndim == 2 and (place := _locate(handler, mirrored := call.mirrored())):
        return handler.multiply(frame, place, mirrored).mT
    return handler.multiply(frame, Place(call.kind, caller=frame.name, ordinal=frame.calls[counter] - 1), call)


def _locate(handler: Handler, call: Call) -> Place | None:
    """Recognise a weight that is a parameter, a run of its rows or one entry of it, transposed or not."""
    parameter = call.weight if isinstance(call.weight, nn.Parameter) or call.weight._base is None else call.weight._base
    if call.kind == "product" or (name := handler.parameter_name(parameter)) is None:
        return None
    if call.weight is parameter:
        return Place(call.kind, name)
    for transposed in (False, True)[: 1 + (call.weight.ndim == 2)]:
        part = call.weight.t() if transposed else call.weight
        start = int(part.storage_offset() - parameter.storage_offset()) // parameter.stride(0)
        if part.shape == parameter.shape[1:] and part.stride() == parameter.stride()[1:]:
            return Place(call.kind, name, (start, start + 1), transposed, is_stacked=True)
        if part.shape[1:] == parameter.shape[1:] and part.stride() == parameter.stride():
            rows = None if len(part) == len(parameter) else (start, start + len(part))
            return Place(call.kind, name, rows, transposed)
    return None


def tensors_in(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


_METADATA = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__", "__get__"}


def reads_values(func: Any, result: Any) -> bool:
    return isinstance(result, Tensor) or getattr(func, "__name__", "") not in _METADATA
