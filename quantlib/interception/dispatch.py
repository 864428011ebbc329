"""See each multiplication that a model makes, and which module makes it, without tracing."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..plan import Address
from . import composites, operations
from .operations import Call

_BATCHED_PRODUCTS = {torch.bmm, Tensor.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__}
SUMS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__}
_METADATA = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__", "__get__"}


class Handler:
    """Decides what becomes of the operations of the modules that it watches."""

    opens_attention = False

    def parameter_name(self, tensor: Tensor) -> str | None:
        raise NotImplementedError

    def multiply(self, frame: "Frame", address: Address, call: Call) -> Tensor:
        raise NotImplementedError

    def other(self, frame: "Frame", func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def module(self, frame: "Frame", forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return forward(*args, **kwargs)

    def derive(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Told of every operation, once it has run."""


@dataclass
class Frame:
    """One call of a module."""

    name: str | None  # None outside every module's forward
    handler: Handler | None
    is_watched: bool = False
    time_first: bool = False
    calls: Counter[str] = field(default_factory=Counter)


class _Current(threading.local):
    frame = Frame(None, None)
    is_suspended = False


_current = _Current()


@contextmanager
def entered(name: str | None, handler: Handler | None) -> Iterator[Frame]:
    outer = _current.frame
    _current.frame = Frame(name, handler, is_watched=outer.is_watched or handler is not None)
    try:
        with _Dispatcher() if handler and not outer.is_watched else nullcontext():
            yield _current.frame
    finally:
        _current.frame = outer


def is_intercepted() -> bool:
    """Whether a handler waits to see the running module call torch's own functions."""
    return _current.frame.handler is not None


@contextmanager
def suspended() -> Iterator[None]:
    """For a handler's own work, which is none of the model's."""
    outer, _current.is_suspended = _current.is_suspended, True
    try:
        with entered(None, None):
            yield
    finally:
        _current.is_suspended = outer


@dataclass(frozen=True, eq=False)
class Watch:
    """A wrapper that sends a module's own operations to `handler`. None only keeps them from its caller's handler."""

    name: str | None  # None for a method other than `forward`, which matters only if no handler has called it
    handler: Handler | None

    def __call__(self, module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._run(method, args, kwargs)
        if self.handler is None:  # a handler's modules run uncompiled, so none is above this one
            return method(*args, **kwargs)
        return torch.compiler.disable(self._run)(method, args, kwargs)

    def _run(self, method: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outer = _current.frame
        is_idle = self.handler is None and not outer.is_watched
        if is_idle or _current.is_suspended or (self.name is None and outer.handler):
            return method(*args, **kwargs)
        with entered(self.name, self.handler) as frame:
            return self.handler.module(frame, method, args, kwargs) if self.handler else method(*args, **kwargs)


class _Dispatcher(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        frame, kwargs = _current.frame, kwargs or {}
        if (handler := frame.handler) is None:
            return func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            return self._open_multi_head_attention(frame, args, kwargs)
        multiply = partial(_multiply, frame, handler)
        if func is functional.scaled_dot_product_attention and handler.opens_attention:
            with self:
                return composites.attention(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            frame.calls["product"] += 2
        if func is torch._grouped_mm and (args[0].ndim, args[1].ndim) == (2, 3):
            result = composites.grouped_product(multiply, *args, **kwargs)
        elif func in _BATCHED_PRODUCTS and _is_stack_of_layers(handler, args):
            ordinal = frame.calls["product"]
            result = torch.stack([*map(multiply, *args)])
            frame.calls["product"] = ordinal + 1
        else:
            result = _dispatch(frame, handler, func, args, kwargs)
        handler.derive(func, args, kwargs, result)
        return result

    def _open_multi_head_attention(self, frame: Frame, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        frame.time_first = True
        try:
            with self:
                # With `value` as another object, the three projections stay apart however the layer is called.
                args = (*args[:2], args[2].view_as(args[2]), *args[3:]) if len(args) > 2 else args
                return composites.multi_head_attention(*args, **kwargs)
        finally:
            frame.time_first = False


def _is_stack_of_layers(handler: Handler, args: Sequence[Any]) -> bool:
    """A batch of inputs times a parameter that has a matrix for each, as some mixtures of experts have it."""
    if len(args) != 2 or not all(operations.is_dense(x) and x.ndim == 3 for x in args):
        return False
    return len(args[0]) == len(args[1]) and handler.parameter_name(base_of(args[1])) is not None


def _multiply(frame: Frame, handler: Handler, left: Tensor, right: Tensor) -> Tensor:
    return _dispatch(frame, handler, torch.matmul, (left, right), {})


def _dispatch(frame: Frame, handler: Handler, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func not in operations.SIGNATURES or (call := operations.parse(func, args, kwargs)) is None:
        return handler.other(frame, func, args, kwargs)
    is_product = call.kind == "product"
    counter = "product" if is_product else "layer"
    frame.calls[counter] += 1
    weighted = call.as_linear() if is_product and call.weight.ndim == 2 else call
    if address := _locate(handler, weighted):
        return handler.multiply(frame, address, weighted)
    if is_product and call.input.ndim == 2 and (address := _locate(handler, call.mirrored())):
        return handler.multiply(frame, address, call.mirrored()).mT
    return handler.multiply(frame, Address(kind=call.kind, caller=frame.name, ordinal=frame.calls[counter] - 1), call)


def _locate(handler: Handler, call: Call) -> Address | None:
    """Recognise a weight that is a parameter, a run of its rows or one entry of it, transposed or not."""
    parameter = base_of(call.weight)
    if call.kind == "product" or (name := handler.parameter_name(parameter)) is None:
        return None
    address = partial(Address, kind=call.kind, parameter=name)
    if call.weight is parameter:
        return address()
    for transposed in (False, True) if call.weight.ndim == 2 else (False,):
        part = call.weight.t() if transposed else call.weight
        start = int(part.storage_offset() - parameter.storage_offset()) // parameter.stride(0)
        if part.shape == parameter.shape[1:] and part.stride() == parameter.stride()[1:]:
            return address(rows=(start, start + 1), transposed=transposed, is_stacked=True)
        if part.shape[1:] == parameter.shape[1:] and part.stride() == parameter.stride():
            rows = None if len(part) == len(parameter) else (start, start + len(part))
            return address(rows=rows, transposed=transposed)
    return None


def address_of_sum(frame: Frame, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Address | None:
    """Counts the call, if it adds two tensors."""
    if func not in SUMS or kwargs or len(args) != 2 or not all(isinstance(x, Tensor) for x in args):
        return None
    frame.calls["sum"] += 1
    return Address(kind="sum", caller=frame.name, ordinal=frame.calls["sum"] - 1)


def base_of(x: Tensor) -> Tensor:
    """The tensor that x is a view of, or else x."""
    return x if isinstance(x, nn.Parameter) or x._base is None else x._base


def tensors_in(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def reads_values(func: Any, result: Any) -> bool:
    return isinstance(result, Tensor) or getattr(func, "__name__", "") not in _METADATA
