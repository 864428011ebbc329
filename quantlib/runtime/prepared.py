"""A weight in the form that a kernel wants, kept until the parameter changes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

_PROBES = 32


def _probe(weight: Tensor) -> list[float]:
    """A few of its values. A write through `.data` leaves no other trace."""
    step = max(weight.numel() // _PROBES, 1) | 1
    return weight.detach().as_strided(((weight.numel() - 1) // step + 1,), (step,)).tolist()


class Prepared[T]:
    def __init__(self) -> None:
        self._entry: tuple[object, T] | None = None

    def get(self, weight: Tensor, prepare: Callable[[], T]) -> T:
        stamp = weight.data_ptr(), weight.is_inference() or weight._version, _probe(weight)
        if (entry := self._entry) is None or entry[0] != stamp:
            entry = self._entry = stamp, prepare()
        return entry[1]

    def __reduce__(self) -> Any:
        return Prepared, ()  # a kernel's own layout cannot be copied or pickled
