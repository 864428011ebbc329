"""The second moments of a layer's input over all the data, which GPTQ calls the Hessian."""

import weakref

import torch
from torch import Tensor

from ..plan.products import linear

_STRIP = 256


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


class Moments:
    """Layers that read the same tensor, as query, key and value do, share one."""

    def __init__(self, rows: Tensor) -> None:
        """All `rows` here are (groups, rows, columns)."""
        self._products = rows.new_zeros(len(rows), rows.shape[2], rows.shape[2], dtype=torch.float32)
        self._sums, self.count = self._products[:, 0].clone(), 0
        self._last: tuple[weakref.ref[Tensor], int] | None = None

    def has_seen(self, x: Tensor) -> bool:
        return self._last is not None and self._last[0]() is x and self._last[1] == _version(x)

    def add(self, x: Tensor, rows: Tensor) -> None:
        """`rows` are those of x that count."""
        if self.has_seen(x):
            return
        self._last, columns = (weakref.ref(x), _version(x)), rows.float().mT.contiguous()
        # The matrix is symmetric, so strips down to the diagonal take little over half of the work.
        for start in range(0, columns.shape[1], _STRIP):
            strip, above = columns[:, start : start + _STRIP], columns[:, : start + _STRIP]
            products = linear(strip[0], above[0]) if len(columns) == 1 else strip @ above.mT
            self._products[:, start : start + _STRIP, : start + _STRIP] += products
        self._sums += columns.sum(2)
        self.count += columns.shape[2]

    def means(self) -> Tensor:
        return self._sums / self.count

    def mean_squares(self) -> Tensor:
        return self._products.diagonal(dim1=1, dim2=2) / self.count

    def covariance(self, centred: bool) -> Tensor:
        """A new tensor: the mean of each product of two columns."""
        whole = self._products.tril()
        for start in range(0, whole.shape[1], _STRIP):
            end = start + _STRIP
            whole[:, :end, start:end] += self._products[:, start:end, :end].tril(start - 1).mT
        return whole.div_(self.count).baddbmm_(self.means()[:, :, None], self.means()[:, None], alpha=-float(centred))
