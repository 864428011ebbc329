"""The second moments of a linear layer's input over all the data, which GPTQ calls the Hessian."""

import weakref

from torch import Tensor

from ..plan.products import linear

_STRIP = 256


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


class Moments:
    """Layers that read the same tensor, as query, key and value do, share one."""

    def __init__(self, rows: Tensor) -> None:
        self.products = rows.new_zeros(rows.shape[1], rows.shape[1]).float()
        self.sums, self.count = self.products[0].clone(), 0
        self._last: tuple[weakref.ref[Tensor], int] | None = None

    def has_seen(self, x: Tensor) -> bool:
        return self._last is not None and self._last[0]() is x and self._last[1] == _version(x)

    def add(self, x: Tensor, rows: Tensor) -> None:
        """`rows` are those of x that count."""
        if self.has_seen(x):
            return
        self._last, rows = (weakref.ref(x), _version(x)), rows.float()
        columns = rows.T.contiguous()
        # The matrix is symmetric, so strips down to the diagonal take little over half of the work.
        for start in range(0, len(columns), _STRIP):
            end = start + _STRIP
            self.products[start:end, :end] += linear(columns[start:end], columns[:end])
        self.sums += rows.sum(0)
        self.count += len(rows)

    def mean_squares(self) -> Tensor:
        return self.products.diagonal() / self.count

    def covariance(self, centred: bool) -> Tensor:
        """A new matrix: the mean of each product of two channels."""
        whole = self.products.tril()
        for start in range(0, len(whole), _STRIP):
            end = start + _STRIP
            whole[:end, start:end] += self.products[start:end, :end].tril(start - 1).T
        mean = self.sums / self.count
        return whole.div_(self.count).addr_(mean, mean, alpha=-float(centred))
