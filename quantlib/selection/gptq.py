"""GPTQ: round a weight one column at a time, and let the later columns make up for the error."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calibration.moments import Moments
from ..calibration.sampling import Rows
from ..plan import Quantization, QuantizedWeight, Site
from ..plan.matrices import by_group, per_column
from ..plan.weights import fitted, for_outputs, scales_of

_DAMPING = 0.3
_BLOCK = 128
_WEIGHTS_AT_ONCE = 1 << 24
_TINY = torch.finfo(torch.float32).tiny


class Feedback(NamedTuple):
    """The inputs' damped covariance, factorised."""

    order: Tensor  # of the columns, last first
    shares: Tensor  # how much of each one's error goes to each other one
    pivots: Tensor  # in that order, each one's variance that those rounded after it do not predict
    damping: float  # what was added to each variance, as a share of it

    @property
    def unpredicted(self) -> Tensor:
        """The pivots in the columns' own order, and on the scale of the undamped variances."""
        return self.pivots[:, self.order.argsort()] / (1 + self.damping)

    def solve(self, products: Tensor) -> Tensor:
        """The ridge regression's weights, from each output's (groups, outputs, columns) covariance with the inputs."""
        options: dict[str, Any] = {"left": False, "unitriangular": True}
        halfway = torch.linalg.solve_triangular(self.shares, products[:, :, self.order], upper=True, **options)
        weights = torch.linalg.solve_triangular(self.shares.mT, halfway / self.pivots[:, None], upper=False, **options)
        return weights[:, :, self.order.argsort()]


def feedback_for(site: Site, rows: Rows, moments: Moments | None, centred: bool) -> Feedback:
    """From the moments if there are any. `centred` leaves the mean's effect to bias correction."""
    return (
        feedback_from_moments(moments, site.smoothing, centred) if moments else _from_rows(rows, site.groups, centred)
    )


def _from_rows(rows: Rows, groups: int, centred: bool) -> Feedback:
    x, shares = by_group(rows.values.float(), groups), rows.shares / rows.shares.sum()
    if centred:
        x = x - (shares @ x)[:, None]
    x = x * shares.sqrt()[:, None]
    energy = x.square().sum(1)
    energy = energy + 0.01 * energy.mean(1, keepdim=True) + _TINY
    order = _weakest_first(energy)
    deviation = energy[:, order].sqrt()
    x = x[:, :, order] / deviation[:, None]
    return _factorised(order, x.mT @ x, deviation, x.shape[1])


def feedback_from_moments(moments: Moments, smoothing: Tensor | None, centred: bool) -> Feedback:
    covariance = moments.covariance(centred)
    variances = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
    # The median, since one token's huge activation can make the mean larger than nearly every channel.
    floor = 0.01 * variances.median(1, keepdim=True).values + 1e-5 * moments.mean_squares()
    deviation = (variances + floor.clamp(min=1e-8 * float(variances.max()) + _TINY)).sqrt()
    correlation = covariance.div_(deviation[:, None]).div_(deviation[:, :, None])
    deviation = deviation if smoothing is None else deviation / per_column(smoothing, covariance)[:, 0]
    order = _weakest_first(deviation)
    correlation = covariance = correlation[:, order[:, None], order]
    return _factorised(order, correlation, deviation[:, order], moments.count)


def _weakest_first(energy: Tensor) -> Tensor:
    """The strongest columns are rounded first, while there are most others left to correct them."""
    return energy.sum(0).argsort(stable=True)


def _factorised(order: Tensor, correlation: Tensor, deviation: Tensor, rows: int) -> Feedback:
    # With few rows to a column, the sample's correlations are largely chance.
    damping = _DAMPING * deviation.shape[1] / rows + 0.01
    correlation.diagonal(dim1=1, dim2=2).fill_(1 + damping)
    lower = torch.linalg.cholesky(correlation).mul_(deviation[:, :, None])
    roots = lower.diagonal(dim1=1, dim2=2).clone()
    return Feedback(order, lower.div_(roots[:, None]).mT.contiguous(), roots.square(), damping)


def _by_column(values: float | Tensor, how: Quantization, matrix: Tensor) -> Tensor:
    """Scales or zero points from `scales_of`, as (groups, runs of columns that share one, outputs)."""
    values = torch.as_tensor(values, dtype=torch.float32, device=matrix.device)
    return (values[..., 0] if how.group_size else values.expand(*matrix.shape[:2], 1)).mT.contiguous()


def compensated(feedback: Feedback, matrix: Tensor, how: Quantization) -> QuantizedWeight:
    """Output channels do not affect each other, so a large layer goes a part at a time."""
    how, width = fitted(matrix, how), max(_WEIGHTS_AT_ONCE // matrix[:, 0].numel(), 1)
    parts = (slice(start, start + width) for start in range(0, matrix.shape[1], width))
    codes = [_codes(feedback, matrix[:, part], for_outputs(how, len(matrix), part)) for part in parts]
    return QuantizedWeight(how, torch.cat(codes, 1))


def _codes(feedback: Feedback, matrix: Tensor, how: Quantization) -> Tensor:
    """In the LDL form."""
    order, shares = feedback.order, feedback.shares
    scales, zero_points = (part if part is None else _by_column(part, how, matrix) for part in scales_of(how, matrix))
    assert scales is not None
    runs = (order // (how.group_size or len(order))).tolist()
    unit = how if how.granularity != "tensor" else Quantization(format=how.grid)
    exact = matrix[:, :, order].mT.contiguous()
    is_pruned = exact == 0 if 0 in unit.format.finite_values and not exact.all() else None
    rounded, errors = torch.empty_like(exact), torch.zeros_like(exact)
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = torch.baddbmm(exact[:, start:end], shares[:, start:end, end:], errors[:, end:])
        for column in reversed(range(start, end)):
            own, later, run = slice(column, column + 1), slice(column + 1, end), slice(runs[column], runs[column] + 1)
            target = torch.baddbmm(targets[:, column - start, None], shares[:, own, later], errors[:, later])
            if is_pruned is not None:
                target.masked_fill_(is_pruned[:, own], 0)
            zero_point = None if zero_points is None else zero_points[:, run]
            rounded[:, own] = value = unit.round_at(target.div_(scales[:, run]), 1.0, zero_point).mul_(scales[:, run])
            errors[:, own] = exact[:, own] - value
    return QuantizedWeight.nearest(rounded[:, order.argsort()].mT.contiguous(), how).codes
