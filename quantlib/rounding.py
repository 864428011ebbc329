"""Round a site's two factors. The search, the quantized model and the exporters all go through here."""

import torch
from torch import Tensor

from . import codecs
from .formats import get_format
from .operations import per_column
from .plan import Quantization, Site


def scale_from(top: Tensor, format: str) -> Tensor:
    """The float32 scale that maps `top` to the format's target. An all-zero tensor gets 1."""
    scale = top.float() / top.new_full((), get_format(format).target, dtype=torch.float32)
    return torch.where(top > 0, scale.clamp(min=2.0**-149), 1.0)


def along(per_channel: Tensor, axis: int) -> Tensor:
    """Shaped to broadcast along `axis`, counted from the end."""
    return per_channel.view(-1, *[1] * (-1 - axis))


def round_input(
    x: Tensor, how: Quantization, axis: int = -1, smoothing: Tensor | None = None, seed: int | None = None
) -> Tensor:
    """`axis`, counted from the end, is the one that the site sums over."""
    format, scale, generator = get_format(how.format), how.scale, codecs.generator_for(seed, x.device)
    if smoothing is not None:
        smoothing = along(smoothing, axis)
        if scale is None or format.block:
            return (round_input(x / smoothing, how, axis, None, seed) * smoothing).to(x.dtype)
        scale = smoothing * scale
    elif scale is None and not format.block and x.numel():
        scale = scale_from(x.detach().abs().nan_to_num(0, 0).amax(axis, keepdim=True), how.format)
    return codecs.simulate(x, format, scale, axis, generator)


def site_input(site: Site, x: Tensor, axis: int = -1, seed: int | None = None) -> Tensor:
    smoothing = None if site.smoothing is None else site.smoothing.to(x.device)
    if site.offset is None:
        return round_input(x, site.input, axis, smoothing, seed)
    offset = along(site.offset.to(x.device), axis)
    return (round_input(x - offset, site.input, axis, smoothing, seed) + offset).to(x.dtype)


def matrix_scale(how: Quantization, matrix: Tensor) -> float | Tensor | None:
    return how.scale.to(matrix.device).view(len(matrix), -1, 1) if isinstance(how.scale, Tensor) else how.scale


def round_matrix(matrix: Tensor, how: Quantization, seed: int | None = None) -> Tensor:
    generator = codecs.generator_for(seed, matrix.device)
    return codecs.simulate(matrix, get_format(how.format), matrix_scale(how, matrix), -1, generator)


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def smoothed(matrix: Tensor, smoothing: Tensor | None) -> Tensor:
    return widened(matrix) if smoothing is None else widened(matrix) * per_column(smoothing, matrix)


def unsmoothed(matrix: Tensor, smoothing: Tensor | None) -> Tensor:
    return matrix if smoothing is None else matrix / per_column(smoothing, matrix)


def stored_matrix(site: Site, matrix: Tensor) -> Tensor:
    """The weight matrix as hardware would hold it: smoothed, and on the format's grid."""
    assert site.weight is not None
    if site.codes is None:
        return round_matrix(smoothed(matrix, site.smoothing), site.weight, site.seed)
    scale = matrix_scale(site.weight, matrix)
    assert scale is not None
    return codecs.values_of(site.codes.to(matrix.device), get_format(site.weight.format), scale)


def effective_matrix(site: Site, matrix: Tensor) -> Tensor:
    """What goes with `round_input`, which has undone the smoothing on its side too."""
    return unsmoothed(stored_matrix(site, matrix), site.smoothing)
