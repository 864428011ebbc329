"""A copy of a model that shares nothing with it."""

import copy
import io
import threading
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .wrapping import Wrapped

_UNCOPYABLE = (io.IOBase, type(threading.Lock()), type(threading.RLock()))
Copies = dict[int, Any]  # deepcopy's memo: the copy of each object, by the original's id


class _DetachingCopies(TorchFunctionMode):
    """deepcopy refuses a tensor that a computation made, such as a stored feature map."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


@torch.inference_mode(False)
def independent_copy(model: nn.Module, given: Copies | None = None) -> nn.Module:
    """A deep copy whose hooks and patched methods refer to the copy, where they referred to the model.

    `given` has what takes the place of some of the model's objects, which are then not copied.
    """
    copies: Copies = dict(given or {})
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, _UNCOPYABLE):
                copies[id(value)] = value
            elif type(value) is OrderedDict and not value:  # a module's dozen tables of hooks take deepcopy longest
                copies[id(value)] = OrderedDict()
    try:
        with _DetachingCopies():
            twin = copy.deepcopy(model, copies)
    except TypeError as error:
        raise ValueError(f"The model holds something that cannot be copied: {error}.") from error
    for module in twin.modules():
        _rebind_all(vars(module), copies, depth=1)
    return twin


def _rebind_all(container: dict[Any, Any] | list[Any], copies: Copies, depth: int) -> None:
    for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if isinstance(value, FunctionType | MethodType | partial):
            container[key] = _rebound(value, copies)
        elif isinstance(value, Wrapped):
            value.own = _rebound(value.own, copies)
        elif depth and isinstance(value, dict | list):
            _rebind_all(value, copies, depth - 1)


def _rebound(value: Any, copies: Copies) -> Any:
    """`value`, with the copy in place of each part of the model that it is or refers to. deepcopy skips functions."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, FunctionType):
        return _rebound_function(value, copies)
    if isinstance(value, MethodType):
        return MethodType(_rebound(value.__func__, copies), _rebound(value.__self__, copies))
    if isinstance(value, partial):
        keywords = {name: _rebound(item, copies) for name, item in value.keywords.items()}
        twin = partial(_rebound(value.func, copies), *(_rebound(item, copies) for item in value.args), **keywords)
        twin.__dict__.update(value.__dict__)
        return twin
    return value


def _rebound_function(function: Any, copies: Copies) -> Any:
    copies[id(function)] = function  # it may refer to itself
    copies.setdefault(id(copies), []).append(function)  # as deepcopy does, so that its id stays its own
    names = [name for name in function.__code__.co_names if _is_copied(function.__globals__.get(name), copies)]
    cells = tuple(_rebound_cell(cell, copies) for cell in function.__closure__ or ())
    defaults = tuple(_rebound(value, copies) for value in function.__defaults__ or ())
    keywords = {name: _rebound(value, copies) for name, value in (function.__kwdefaults__ or {}).items()}
    before = (*(function.__closure__ or ()), *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if not names and all(map(_is_same, before, (*cells, *defaults, *keywords.values()))):
        return function
    scope = function.__globals__
    if names:
        scope = scope | {name: copies[id(scope[name])] for name in names}
    twin = copies[id(function)] = FunctionType(function.__code__, scope, function.__name__, defaults, cells)
    twin.__kwdefaults__, twin.__dict__ = keywords, dict(function.__dict__)
    return twin


def _rebound_cell(cell: CellType, copies: Copies) -> CellType:
    with suppress(ValueError):  # an empty cell
        if not _is_same(contents := _rebound(cell.cell_contents, copies), cell.cell_contents):
            return CellType(contents)
    return cell


def _is_copied(value: Any, copies: Copies) -> bool:
    return copies.get(id(value), value) is not value


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, MethodType) and a == b)
