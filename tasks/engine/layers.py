"""The per-layer part of a result: formats, errors, and where the values fall on each format's grid."""

from typing import Any

import numpy as np
from torch import Tensor

import quantlib as ql
from quantlib.observers import Distribution
from quantlib.plan import Quantization
from quantlib.rounding import matrix_scale, smoothed

from ..store import BINS_PER_OCTAVE, OCTAVES

_WEIGHT_ROWS = 512


def describe_layers(calibration: ql.Calibration, plan: ql.Plan) -> list[dict[str, Any]]:
    errors, layers = ql.layer_errors(calibration, plan).to_dict("index"), []
    for site in plan.sites:
        seen = calibration.sites[site.layer]
        input, weight = seen.input, seen.other
        if site.smoothing is not None and seen.rows:
            rows = seen.rows.values[seen.rows.is_uniform].cpu()
            input = Distribution.of((rows if site.offset is None else rows - site.offset) / site.smoothing)
        weight_scale = site.weight and site.weight.scale
        if site.weight and seen.weight is not None:
            matrix = smoothed(seen.matrix(), site.smoothing)
            if isinstance(scale := matrix_scale(site.weight, matrix), Tensor):
                matrix, weight_scale = matrix / scale, 1.0
            weight = Distribution.of(matrix[:, :: max(matrix.shape[1] // _WEIGHT_ROWS, 1)])
        layer = {"layer": site.layer, "macs": site.macs, "weights": 0 if seen.weight is None else seen.weight.numel()}
        layer |= errors.get(site.layer, {}) | _side("input", site.input, site.input.scale, input)
        layers.append(layer | (_side("weight", site.weight, weight_scale, weight) if site.weight else {}))
    return layers


def _side(side: str, how: Quantization, scale: Any, distribution: Distribution | None) -> dict[str, Any]:
    """The histogram counts, in thousandths of the non-zero values, down from twice the format's target."""
    format = ql.get_format(how.format)
    described = {f"{side}_format": how.format, f"{side}_scale": how.scale if isinstance(how.scale, float) else None}
    if distribution is None or scale is None or format.block:
        return described
    magnitudes, counts = distribution.values.abs().double().numpy(), distribution.counts.numpy()
    magnitudes *= 0.999  # a peak that the scale maps to the target must not look clipped
    magnitudes, counts = magnitudes[magnitudes > 0], counts[magnitudes > 0]
    depths = np.clip(
        (1 - np.log2(magnitudes / scale / format.target)) * BINS_PER_OCTAVE, 0, BINS_PER_OCTAVE * OCTAVES - 1
    )
    shares = np.bincount(depths.astype(int), counts, BINS_PER_OCTAVE * OCTAVES) / max(counts.sum(), 1)
    return described | {f"{side}_histogram": [float(f"{1000 * share:.3g}") for share in shares]}
