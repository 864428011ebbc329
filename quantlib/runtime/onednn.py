"""oneDNN's products of unsigned bytes and signed bytes, and a check of whether this machine's are exact."""

import platform
from functools import cache

import torch
from torch import Tensor

from .tensor_cores import Geometry

_ONEDNN = torch.ops.onednn
_INT16_MAX = 2**15 - 1
_NO_ZERO_POINT = torch.zeros(1, dtype=torch.int64)


class Kernel:
    """One layer's weight, packed for inputs like `example`."""

    def __init__(self, levels: Tensor, scales: Tensor, geometry: Geometry | None, example: Tensor, zero_point: int):
        self._scales, self._geometry, self._zero_point = scales.contiguous(), geometry, zero_point
        levels = levels.to(torch.int8).contiguous()
        if geometry is None:
            self._weight = _ONEDNN.qlinear_prepack(levels, None)
        else:
            self._weight = _ONEDNN.qconv_prepack(levels, self._scales, 1.0, zero_point, *geometry, example.shape)

    def __call__(self, codes: Tensor, bias: Tensor | None) -> Tensor:
        """Each INT32 sum times its channel's scale, plus the bias, in float32."""
        operands = codes, 1.0, self._zero_point, self._weight, self._scales, _NO_ZERO_POINT, bias
        if self._geometry is None:
            return _ONEDNN.qlinear_pointwise.default(*operands, 1.0, 0, torch.float32, "none", [], "")
        return _ONEDNN.qconv_pointwise.default(*operands, *self._geometry, 1.0, 0, torch.float32, "none", [], "")


def _is_exact(level: int, inputs: tuple[int, ...], weight: tuple[int, ...], groups: int = 1) -> bool:
    codes, levels = torch.full(inputs, 255, dtype=torch.uint8), torch.full(weight, level)
    geometry = Geometry((1, 1), (0, 0), (1, 1), groups) if len(weight) == 4 else None
    sums = Kernel(levels, torch.ones(len(levels)), geometry, codes, 0)(codes, None)
    return bool((sums == 255 * levels[0].sum()).all())


_DENSE_PROBES = (
    ((1, 64), (16, 64)),
    ((64, 64), (64, 64)),
    ((1, 16, 8, 8), (16, 16, 3, 3)),
    ((1, 16, 8, 8), (16, 16, 1, 1)),
)


@cache
def is_available() -> bool:
    """With weights within ±64, which no x86 processor can overflow on."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    with torch.device("cpu"):
        return is_x86 and all(_is_exact(-64, *shapes) for shapes in _DENSE_PROBES)


@cache
def _saturates(is_depthwise: bool) -> bool:
    with torch.device("cpu"):
        if is_depthwise:
            return not _is_exact(127, (1, 16, 8, 8), (16, 1, 3, 3), 16)
        return not all(_is_exact(127, *shapes) for shapes in _DENSE_PROBES)


def may_saturate(largest_code: int, largest_level: int, is_depthwise: bool) -> bool:
    """Without VNNI, a processor adds each two products in 16 bits, and silently clips them."""
    return 2 * largest_code * largest_level > _INT16_MAX and _saturates(is_depthwise)
