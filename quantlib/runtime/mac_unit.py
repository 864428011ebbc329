"""The `mac` back end: every product and sum of a layer on the bit-accurate unit. It is for measuring, and is slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import codecs, mac
from ..mac.costs import multiplier_of
from ..plan import QuantizedWeight, Site
from .tensor_cores import Factors, Geometry, TensorCores

_RESULTS_AT_ONCE = 1 << 20


def _patches(x: Tensor, kernel: torch.Size, geometry: Geometry) -> Tensor:
    """As (batch, *places, groups, columns), with the channels of each tap side by side, as in the weight matrix."""
    x = torch.nn.functional.pad(x, [side for side in reversed(geometry.padding) for _ in range(2)])
    for axis, (size, stride, dilation) in enumerate(zip(kernel, geometry.stride, geometry.dilation, strict=True), 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    by_group = x.unflatten(1, (geometry.groups, -1)).movedim((1, 2), (len(kernel) + 1, -1))
    return by_group.flatten(len(kernel) + 2)


class MacUnit(TensorCores):
    """The scales and the bias follow in FP32."""

    def __init__(self, site: Site, weight: QuantizedWeight | None, unit: mac.Unit) -> None:
        super().__init__(site, weight)
        self._unit = unit

    @classmethod
    def check(cls, site: Site, layer: Any) -> None:
        try:
            multiplier_of(site)
        except ValueError as error:
            raise ValueError(f"The mac back end cannot run layer {site.layer!r}. {error}") from None
        assert site.weight is not None
        if not cls.has_factors(site, layer) or isinstance(site.weight.zero_point, Tensor):
            raise ValueError(
                f"The mac back end cannot run layer {site.layer!r}: it takes linear layers and zero-padded "
                "convolutions whose weight is their own and has no zero point per channel. Exclude it."
            )

    def otherwise(self, simulate: Callable[[], Tensor]) -> Tensor:
        raise ValueError(f"The mac back end cannot run this call of {self.site.layer!r}, or its weight has changed.")

    def has_kernels(self, x: Tensor) -> bool:
        return True

    def sums(self, values: Tensor, factors: Factors) -> Tensor:
        assert self.site.input is not None and self.site.weight is not None
        formats, geometry = (self.site.input.grid, self.site.weight.grid), factors.geometry
        rows = _patches(values, factors.shape[2:], geometry) if geometry else values[..., None, :]
        weight = factors.weight.codes.cpu()
        parts = rows.reshape(-1, *rows.shape[-2:])
        sums = [
            mac.dot(codecs.codes_of(part, formats[0], 1.0)[:, :, None], weight, *formats, unit=self._unit)
            for part in parts.split(max(_RESULTS_AT_ONCE // factors.shape[0], 1))
        ]
        output = torch.cat(sums).float().view(*rows.shape[:-2], -1)
        return output.movedim(-1, 1).contiguous() if geometry else output
