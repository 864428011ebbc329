"""A weight in the form that a kernel wants, kept until the parameter changes."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

_PROBES = 32


class Prepared[T]:
    """A write through `.data` leaves a tensor's version as it is. It does end copy-on-write, so that is the alarm."""

    def __init__(self) -> None:
        self._entry: tuple[object, T] | None = None

    def get(self, weight: Tensor, prepare: Callable[[], T], use: object = None) -> T:
        """Another `use` prepares it again."""
        if (entry := self._entry) is None or entry[0] != (use, _stamp(weight)):
            prepared = prepare()
            _arm(weight)
            entry = self._entry = (use, _stamp(weight)), prepared
        return entry[1]

    def __reduce__(self) -> Any:
        return Prepared, ()  # a kernel's own layout cannot be copied or pickled


# Several sites may share a storage. Each must notice that another has found it written to, and armed it again.
_armings: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


def _arm(weight: Tensor) -> None:
    storage = weight.untyped_storage()
    # One that cannot be resized is a mapped file's, or has a NumPy view, through which writes would go unseen.
    if storage.resizable() and not (torch._C._is_cow_tensor(weight) and storage in _armings):
        _armings[storage] = object()
        with suppress(RuntimeError):  # as in shared memory
            torch._lazy_clone(weight.detach())


def _stamp(weight: Tensor) -> tuple[object, ...]:
    place = _armings.get(weight.untyped_storage()), weight.storage_offset(), weight.stride()
    return place, weight.is_inference() or weight._version, torch._C._is_cow_tensor(weight) or _probe(weight)


def _probe(weight: Tensor) -> tuple[int, list[float]]:
    """Where no alarm can be set, its address and a few of its values."""
    step = max(weight.numel() // _PROBES, 1) | 1
    return weight.data_ptr(), weight.detach().as_strided(((weight.numel() - 1) // step + 1,), (step,)).tolist()
