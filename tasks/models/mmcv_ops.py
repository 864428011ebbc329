"""Stand in for mmcv's compiled operators, which do not build on current torch, with torchvision's."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from torch import Tensor
from torchvision import ops

_NAME = "mmcv._ext"
_AVERAGE_POOLING = 1


class _StandIn(ModuleType):
    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        return ops.nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)

    @staticmethod
    def roi_align_forward(
        features: Tensor,
        rois: Tensor,
        output: Tensor,
        *_argmax: Tensor,
        aligned_height: int,
        aligned_width: int,
        spatial_scale: float,
        sampling_ratio: int,
        pool_mode: int,
        aligned: bool,
    ) -> None:
        if pool_mode != _AVERAGE_POOLING:
            _refuse("roi_align with max pooling")
        size = [aligned_height, aligned_width]
        output.copy_(ops.roi_align(features, rois, size, spatial_scale, sampling_ratio, aligned))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """mmcv checks on import that every operator exists, so the others fail only when called."""
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **options: _refuse(name)


def _refuse(operator: str) -> NoReturn:
    raise ValueError(f"This model needs mmcv's {operator}, which only a compiled mmcv has.")


def provide() -> str:
    """Make `mmcv.ops` importable, and name the library whose operators it runs."""
    try:
        module = importlib.import_module(_NAME)
    except ModuleNotFoundError as error:
        if error.name != _NAME:  # mmcv itself is missing, or something that it imports
            raise
        module = sys.modules[_NAME] = _StandIn(_NAME)
    return "torchvision" if isinstance(module, _StandIn) else "mmcv"
