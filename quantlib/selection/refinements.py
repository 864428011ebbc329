"""Ways to lower a layer's error in the same formats: exact pixels, SmoothQuant, GPTQ and bias correction."""

from dataclasses import replace

import torch
from torch import Tensor

from ..calibration.observers import Distribution
from ..calibration.sampling import Rows
from ..plan import Quantization, QuantizedWeight, Site
from ..plan.matrices import by_group, multiply_rows, per_column
from ..plan.sites import round_smoothed
from ..plan.weights import fitted, round_matrix, scales_of
from ..recipes import Recipe
from .candidates import input_candidates, weight_candidates
from .scale_rules import Operand

_STRENGTHS = (0.0, 0.35, 0.7, 1.0)
_PROBE_ROWS = 256
_PEAK_FLOOR = 0.5
_DAMPING = 0.3
_BLOCK = 128


def pixel_steps(rows: Rows, input: Distribution) -> Tensor | None:
    """Each channel's step, if the input is a normalised 8-bit image, which rounding to another grid would only blur."""
    if input.bounds is None or not (steps := (input.bounds[1] - input.bounds[0]) / 255).all():
        return None
    x = rows.values.float().cpu()
    levels = (x - input.bounds[0]) / steps
    # Zeros are the convolution's padding.
    return steps if (levels - levels.round())[x != 0].abs().le(0.1).all() else None


def smoothing_factors(rows: Rows, matrix: Tensor, input: Distribution, recipe: Recipe) -> Tensor | None:
    """Move range from the input's channels into the weight's columns, as far as lowers the estimated error."""
    # A channel that has been quiet may not stay so. With the factors from half of the samples and the range from all,
    # such surprises count against smoothing here, instead of being clipped later.
    peaks = input.partial_peaks.to(matrix.device)
    if not peaks.any():
        return None
    peaks = peaks / peaks.max()
    peaks += _PEAK_FLOOR * peaks.square().mean().sqrt()
    every = max(len(rows.values) // _PROBE_ROWS, 1)
    x, shares = rows.values[::every].float(), rows.shares[::every]
    probe = matrix[:, :: max(matrix.shape[1] // _PROBE_ROWS, 1)].contiguous()
    groups, column_energy = len(matrix), probe.square().sum(1)

    def column_means(values: Tensor) -> Tensor:
        return by_group((shares @ values.flatten(1)).view(1, *x.shape[1:]), groups)[:, 0]

    input_energy = column_means(x.square())
    plain = replace(recipe, input_scale="minmax", weight_scale="minmax")

    def noise(factors: Tensor) -> float:
        """As if rounding errors were independent, which takes no matrix product."""
        top = float((input.channel_peaks / factors.cpu()).max())
        inputs = input_candidates(Operand(replace(input, peak=top)), plain)
        columns = per_column(factors, probe)
        moved = probe * columns
        input_errors = (round_smoothed(x, how, factors).sub_(x).square_() for how in inputs)
        weight_errors = (round_matrix(moved, how).sub_(moved).square_() for how in weight_candidates(moved, plain))
        from_input = [float((column_means(errors) * column_energy).sum()) for errors in input_errors]
        from_weight = [float((errors.sum(1) / columns[:, 0] ** 2 * input_energy).sum()) for errors in weight_errors]
        return min(from_input, default=0) + min(from_weight)

    strength = min(_STRENGTHS, key=lambda strength: noise(peaks**strength))
    return (peaks**strength).cpu() if strength else None


def _feedback(rows: Rows, matrix: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
    """The order of the columns, last first, and how much of each one's error goes to each other one."""
    x, shares = by_group(rows.values.float(), len(matrix)), rows.shares / rows.shares.sum()
    if centred:  # bias correction removes the mean's effect
        x = x - (shares @ x)[:, None]
    x = x * shares.sqrt()[:, None]
    energy = x.square().sum(1)
    energy = energy + 0.01 * energy.mean(1, keepdim=True) + torch.finfo(torch.float32).tiny
    # The strongest columns go first, while there are most others left to correct them.
    order = energy.sum(0).argsort(stable=True)
    deviation = energy[:, order].sqrt()
    x = x[:, :, order] / deviation[:, None]
    correlation = x.mT @ x
    # With few rows to a column, the sample's correlations are largely chance.
    correlation.diagonal(dim1=1, dim2=2).fill_(1 + _DAMPING * len(order) / x.shape[1] + 0.01)
    lower = torch.linalg.cholesky(correlation) * deviation[:, :, None]
    return order, (lower / lower.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()


def _by_column(values: float | Tensor, how: Quantization, matrix: Tensor) -> Tensor:
    """Scales or zero points from `scales_of`, as (groups, runs of columns that share one, outputs)."""
    values = torch.as_tensor(values, dtype=torch.float32, device=matrix.device)
    return (values[..., 0] if how.group_size else values.expand(*matrix.shape[:2], 1)).mT.contiguous()


def compensated(rows: Rows, matrix: Tensor, how: Quantization, centred: bool) -> QuantizedWeight:
    """Round one column at a time, and let the later columns make up for the error (GPTQ, in its LDL form)."""
    order, feedback = _feedback(rows, matrix, centred)
    how = fitted(matrix, how)
    scales, zero_points = (part if part is None else _by_column(part, how, matrix) for part in scales_of(how, matrix))
    assert scales is not None
    runs = (order // (how.group_size or len(order))).tolist()
    unit = how if how.granularity != "tensor" else Quantization(format=how.grid)
    exact = matrix[:, :, order].mT.contiguous()
    is_pruned = exact == 0 if 0 in unit.format.finite_values and not exact.all() else None
    rounded, errors = torch.empty_like(exact), torch.zeros_like(exact)
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = torch.baddbmm(exact[:, start:end], feedback[:, start:end, end:], errors[:, end:])
        for column in reversed(range(start, end)):
            own, later, run = slice(column, column + 1), slice(column + 1, end), slice(runs[column], runs[column] + 1)
            target = torch.baddbmm(targets[:, column - start, None], feedback[:, own, later], errors[:, later])
            if is_pruned is not None:
                target.masked_fill_(is_pruned[:, own], 0)
            zero_point = None if zero_points is None else zero_points[:, run]
            rounded[:, own] = value = unit.round_at(target.div_(scales[:, run]), 1.0, zero_point).mul_(scales[:, run])
            errors[:, own] = exact[:, own] - value
    return QuantizedWeight.nearest(rounded[:, order.argsort()].mT.contiguous(), how)


def bias_shift(site: Site, rows: Rows, matrix: Tensor) -> Tensor:
    """The mean of what quantization takes from each output channel."""
    x, shares = rows.values.float(), rows.shares / rows.shares.sum()
    rounded = site.round_input(x)
    exact_mean, rounded_mean = (torch.tensordot(shares, side, 1)[None] for side in (x, rounded))
    weight = site.effective_matrix(matrix)
    return (multiply_rows(exact_mean - rounded_mean, weight) + multiply_rows(exact_mean, matrix - weight))[0].cpu()
