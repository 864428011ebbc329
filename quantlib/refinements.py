"""Ways to lower a layer's error at the same 8 bits: exact pixels, smoothing, compensation and bias correction."""

from dataclasses import replace

import torch
from torch import Tensor

from .codecs import codes_of
from .formats import get_format
from .launch import round_nearest
from .observers import Distribution
from .operations import by_group, multiply_rows, per_column
from .plan import Quantization, Site
from .recipes import Recipe
from .rounding import effective_matrix, matrix_scale, round_input, round_matrix, site_input
from .sampling import Rows
from .scales import Operand, candidates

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

    def noise(factors: Tensor) -> float:
        """As if rounding errors were independent, which takes no matrix product."""
        top = float((input.channel_peaks / factors.cpu()).max())
        ranged = Operand(replace(input, peak=top))
        inputs = candidates(ranged, recipe.candidates, "minmax", recipe)
        columns = per_column(factors, probe)
        moved = probe * columns
        weights = candidates(
            Operand(moved, recipe.per_channel), recipe.weight_candidates or recipe.candidates, "minmax", recipe
        )
        from_input = (
            column_means(round_input(x, how, -1, factors).sub_(x).square_()) * column_energy for how in inputs
        )
        from_weight = (
            round_matrix(moved, how).sub_(moved).square_().sum(1) / columns[:, 0] ** 2 * input_energy for how in weights
        )
        return sum(min(float(error.sum()) for error in side) for side in (from_input, from_weight))

    strength = min(_STRENGTHS, key=lambda strength: noise(peaks**strength))
    return (peaks**strength).cpu() if strength else None


def compensated_codes(rows: Rows, matrix: Tensor, how: Quantization, centred: bool) -> Tensor:
    """Round one column at a time, and let the later columns make up for the error (GPTQ, in its LDL form)."""
    format, scale = get_format(how.format), matrix_scale(how, matrix)
    assert scale is not None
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
    feedback = (lower / lower.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    exact = (matrix / scale)[:, :, order].permute(0, 2, 1).contiguous()
    rounded, errors = torch.empty_like(exact), torch.zeros_like(exact)
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = torch.baddbmm(exact[:, start:end], feedback[:, start:end, end:], errors[:, end:])
        for column in reversed(range(start, end)):
            own, later = slice(column, column + 1), slice(column + 1, end)
            target = torch.baddbmm(targets[:, column - start, None], feedback[:, own, later], errors[:, later])
            rounded[:, own] = value = round_nearest(target, format, 1.0)
            errors[:, own] = exact[:, own] - value
    return codes_of(rounded[:, order.argsort()].mT.contiguous(), format, 1.0).cpu()


def bias_shift(site: Site, rows: Rows, matrix: Tensor) -> Tensor:
    """The mean of what quantization takes from each output channel."""
    x, shares = rows.values.float(), rows.shares / rows.shares.sum()
    rounded = site_input(site, x)
    exact_mean, rounded_mean = (torch.tensordot(shares, side, 1)[None] for side in (x, rounded))
    weight = effective_matrix(site, matrix)
    return (multiply_rows(exact_mean - rounded_mean, weight) + multiply_rows(exact_mean, matrix - weight))[0].cpu()
