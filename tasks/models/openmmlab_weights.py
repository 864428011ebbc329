"""Read the published checkpoints of OpenMMLab's models, without running code from them."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .old_checkpoints import Discarded
from .weights import read_weights

# What the training logs stored beside the weights are made of. `getattr` is how pickle names a method.
_LOG_OBJECTS = (
    "builtins.getattr",
    "mmengine.logging.history_buffer.HistoryBuffer",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
)
_CONFIG_DICTS = ("mmengine.config.config.ConfigDict", "mmcv.utils.config.ConfigDict")
_NOT_FOR_INFERENCE = ("auxiliary_head.", "data_preprocessor.", "ema_")

# From Megvii's YOLOX to mmdet's, in order. Both number the stages, but Megvii counts the stem as the first.
_MEGVII_RENAMES = (
    (r"(C3_\w+|dark[2-4]\.1|dark5\.2)\.conv1\.", r"\1.main_conv."),
    (r"(C3_\w+|dark[2-4]\.1|dark5\.2)\.conv2\.", r"\1.short_conv."),
    (r"\.conv3\.", ".final_conv."),
    (r"\.m\.", ".blocks."),
    (r"^backbone\.backbone\.stem", "backbone.stem"),
    *((rf"^backbone\.backbone\.dark{stage + 1}", f"backbone.stage{stage}") for stage in range(1, 5)),
    (r"^backbone\.(?:lateral|reduce)_conv(\d)", r"neck.reduce_layers.\1"),
    (r"^backbone\.C3_p4", "neck.top_down_blocks.0"),
    (r"^backbone\.C3_p3", "neck.top_down_blocks.1"),
    (r"^backbone\.bu_conv2", "neck.downsamples.0"),
    (r"^backbone\.bu_conv1", "neck.downsamples.1"),
    (r"^backbone\.C3_n3", "neck.bottom_up_blocks.0"),
    (r"^backbone\.C3_n4", "neck.bottom_up_blocks.1"),
    (r"^head\.stems", "neck.out_convs"),
    (r"^head\.(cls|reg)_convs", r"bbox_head.multi_level_\1_convs"),
    (r"^head\.(cls|reg|obj)_preds", r"bbox_head.multi_level_conv_\1"),
)


def _from_megvii(key: str) -> str:
    for pattern, replacement in _MEGVII_RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def read(path: Path) -> dict[str, Tensor]:
    """The weights that inference uses, under mmdet's or mmsegmentation's names."""
    substitutes: list[Any] = [(Discarded, name) for name in _LOG_OBJECTS] + [(dict, name) for name in _CONFIG_DICTS]
    with torch.serialization.safe_globals(substitutes):
        weights = read_weights(path)
    if any(key.startswith("backbone.backbone.dark") for key in weights):
        return {_from_megvii(key): value for key, value in weights.items()}
    return {key: value for key, value in weights.items() if not key.startswith(_NOT_FOR_INFERENCE)}
