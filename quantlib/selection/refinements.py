"""Ways to lower a layer's error in the same formats: exact pixels, SmoothQuant, searched scales, bias correction."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..calibration.moments import Moments
from ..calibration.observers import Distribution
from ..calibration.sampling import Rows
from ..codecs import blocks
from ..plan import Quantization, Site
from ..plan.matrices import by_group, multiply_rows, per_column
from ..plan.quantization import POWERS_OF_TWO
from ..plan.sites import round_smoothed
from ..plan.weights import fitted, round_matrix
from ..recipes import Recipe
from .candidates import input_candidates, weight_candidates
from .scale_rules import Operand

_STRENGTHS = (0.0, 0.35, 0.7, 1.0)
_PROBE_ROWS = 256
_PEAK_FLOOR = 0.5
_GROUP_RATIOS = (1, 0.95, 0.9, 0.875, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5, 0.4)
_BLOCK_RATIOS = (1, 0.92, 0.85, 0.78, 1.08, 1.17, 1.27, 1.38, 1.5)
_CACHED_WEIGHTS = 1 << 19


def as_met(site: Site, rows: Rows | None) -> Rows:
    """A layer's input rows as its quantizer meets them."""
    if rows is None:
        raise ValueError("This recipe needs each layer's input rows: calibrate on batches, with rows > 0.")
    site = site.to(rows.values.device)
    x = rows.values if site.offset is None else rows.values - site.offset
    return rows if site.smoothing is None else replace(rows, values=x / site.smoothing)


def input_energy(site: Site, rows: Rows | None, moments: Moments | None) -> Tensor:
    """Of each column after smoothing, as (groups, columns). From the moments if there are any."""
    if moments:
        energy = moments.mean_squares()
        return energy if site.smoothing is None else energy / per_column(site.smoothing, energy[:, None])[:, 0] ** 2
    assert rows is not None
    return rows.shares @ by_group(rows.values.float().square(), site.groups)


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

    def factors_at(strength: float) -> Tensor:
        # Folded into the layer before, only a power of two is exact in 16 bits.
        return (strength * peaks.log2()).round().exp2() if recipe.target == "vllm" else peaks**strength

    strength = min(_STRENGTHS, key=lambda strength: noise(factors_at(strength)))
    return factors_at(strength).cpu() if strength else None


def searched_scales(matrix: Tensor, how: Quantization, importance: Tensor) -> Quantization:
    """Each group's scale of least squared error, where a column counts by its input's (groups, columns) energy."""
    if how.granularity == "tensor":
        return how
    if how.granularity == "channel":
        found = _searched_by_group(matrix, replace(how, granularity="group", group_size=matrix.shape[2]), importance)
        parts: dict[str, Any] = {
            name: x.flatten() for name in ("scale", "zero_point") if isinstance(x := getattr(found, name), Tensor)
        }
        return replace(how, **parts)
    return _searched_by_group(matrix, how, importance)


def _searched_by_group(matrix: Tensor, how: Quantization, importance: Tensor) -> Quantization:
    how, width = fitted(matrix, how), max(_CACHED_WEIGHTS // matrix[:, 0].numel(), 1)
    importance, found = blocks.split(importance[:, None], how.group_size), []
    # Powers of two lie far apart, and so may a minifloat's. One above MinMax's can then be the best.
    ratios = (1, 2, 0.5) if how.scale_format in POWERS_OF_TWO else _BLOCK_RATIOS if how.grid.block else _GROUP_RATIOS
    for part in matrix.split(width, 1):
        runs = blocks.split(part, how.group_size)
        ends = torch.cat([runs.amin(-1, keepdim=True), runs.amax(-1, keepdim=True)], -1)
        tried = [how.measure(ends * ratio) for ratio in ratios]
        errors = torch.stack([how.round_at(runs, *own).sub_(runs).square_().mul_(importance).sum(-1) for own in tried])
        best = errors.argmin(0, keepdim=True)
        sides = (side for side in zip(*tried, strict=True) if side[0] is not None)
        found.append([torch.stack(side)[..., 0].gather(0, best)[0].cpu() for side in sides])
    scale, *zero_points = (torch.cat(side, 1) for side in zip(*found, strict=True))
    return replace(how, scale=scale, zero_point=zero_points[0].int() if zero_points else None)


def bias_shift(site: Site, rows: Rows, matrix: Tensor) -> Tensor:
    """The mean of what quantization takes from each output channel."""
    x, shares = rows.values.float(), rows.shares / rows.shares.sum()
    rounded = site.round_input(x)
    exact_mean, rounded_mean = (torch.tensordot(shares, side, 1)[None] for side in (x, rounded))
    weight = site.effective_matrix(matrix)
    return (multiply_rows(exact_mean - rounded_mean, weight) + multiply_rows(exact_mean, matrix - weight))[0].cpu()
