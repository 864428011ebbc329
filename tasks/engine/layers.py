"""The per-layer part of a result: formats, errors, and where the values fall on each format's grid."""

from typing import Any

import numpy as np
from torch import Tensor

import quantlib as ql
from quantlib.calibration.observers import Distribution
from quantlib.calibration.statistics import SiteStatistics
from quantlib.formats import FORMAT_NAMES
from quantlib.plan import Quantization, Site
from quantlib.plan.matrices import smoothed

from ..store import BINS_PER_OCTAVE, OCTAVES

_WEIGHT_ROWS = 512
_BINS = BINS_PER_OCTAVE * OCTAVES


def describe_layers(calibration: ql.Calibration, plan: ql.Plan) -> list[dict[str, Any]]:
    errors, layers = ql.layer_errors(calibration, plan).to_dict("index"), []
    for site in plan.sites:
        seen = calibration.sites[site.layer]
        layer = {"layer": site.layer, "macs": site.macs, "weights": site.weights, **errors.get(site.layer, {})}
        if site.input:
            layer |= _side("input", site.input, _input_histogram(site, site.input, seen))
        if site.weight:
            layer |= _side("weight", site.weight, _weight_histogram(site, site.weight, seen))
        layers.append(layer)
    return layers


def _side(side: str, how: Quantization, histogram: list[float] | None) -> dict[str, Any]:
    described = {f"{side}_format": how.name, f"{side}_scale": how.scale if isinstance(how.scale, float) else None}
    return described if histogram is None else described | {f"{side}_histogram": histogram}


def _has_one_grid(how: Quantization) -> bool:
    """Whether the format's own values, at a static scale, are those that the side is rounded to."""
    is_named = how.format.name in FORMAT_NAMES  # the report draws the grid from the name
    return is_named and how.scale is not None and not how.group_size and not how.is_asymmetric


def _input_histogram(site: Site, how: Quantization, seen: SiteStatistics) -> list[float] | None:
    if not _has_one_grid(how) or seen.input is None:
        return None
    if site.smoothing is None or not seen.rows:
        return _histogram(seen.input, how.scale, how.format)
    rows = seen.rows.values[seen.rows.is_uniform].cpu()
    centred = rows if site.offset is None else rows - site.offset
    return _histogram(Distribution.of(centred / site.smoothing), how.scale, how.format)


def _weight_histogram(site: Site, how: Quantization, seen: SiteStatistics) -> list[float] | None:
    if not _has_one_grid(how):
        return None
    if seen.weight is None:
        return None if seen.other is None else _histogram(seen.other, how.scale, how.format)
    matrix, scale = smoothed(seen.matrix(), site.smoothing), how.scale
    if isinstance(scale, Tensor):
        matrix, scale = matrix / scale.to(matrix.device).view(*matrix.shape[:2], 1), 1.0
    some_rows = matrix[:, :: max(matrix.shape[1] // _WEIGHT_ROWS, 1)]
    return _histogram(Distribution.of(some_rows), scale, how.format)


def _histogram(distribution: Distribution, scale: Any, format: ql.Format) -> list[float]:
    """In thousandths of the non-zero values, down from twice the format's target."""
    magnitudes, counts = distribution.values.cpu().abs().double().numpy(), distribution.counts.cpu().numpy()
    magnitudes *= 0.999  # a peak that the scale maps to the target must not look clipped
    magnitudes, counts = magnitudes[magnitudes > 0], counts[magnitudes > 0]
    octaves_down = 1 - np.log2(magnitudes / scale / format.target)
    bins = np.clip(octaves_down * BINS_PER_OCTAVE, 0, _BINS - 1).astype(int)
    shares = np.bincount(bins, counts, _BINS) / max(counts.sum(), 1)
    return [float(f"{1000 * share:.3g}") for share in shares]
