"""Cityscapes in its download layout."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from omegaconf import DictConfig
from PIL import Image

from .folders import find, list_images
from .splits import Sample, Splits, draw_evaluation

# The labelId of each scored class, in the order of the trainIds.
_LABEL_IDS = {
    "road": 7,
    "sidewalk": 8,
    "building": 11,
    "wall": 12,
    "fence": 13,
    "pole": 17,
    "traffic light": 19,
    "traffic sign": 20,
    "vegetation": 21,
    "terrain": 22,
    "sky": 23,
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}
CLASS_NAMES = tuple(_LABEL_IDS)
IGNORED = 255


def read_train_ids(path: Path) -> np.ndarray:
    """Each pixel's trainId, or IGNORED, from a file of labelIds."""
    try:
        with Image.open(path) as image:
            label_ids = np.asarray(image)
    except (OSError, SyntaxError) as error:
        raise ValueError(f"Cannot decode {path}: {error}") from error
    if label_ids.ndim == 3:
        if np.ptp(label_ids[..., :3], axis=-1).any():
            raise ValueError(f"{path} holds colours, not labelIds.")
        label_ids = label_ids[..., 0]
    train_ids = np.full(256, IGNORED, np.uint8)
    train_ids[list(_LABEL_IDS.values())] = range(len(_LABEL_IDS))
    return train_ids.take(label_ids, mode="clip")


def read(cfg: DictConfig, root: str, calibration: Sequence[Sample] = ()) -> Splits:
    images, labels = (find(root, "cityscapes", kind, "val") for kind in ("leftImg8bit", "gtFine"))
    evaluation = []
    for frame in map(Path, draw_evaluation(list_images(images).images, cfg)):
        name = f"{frame.stem.removesuffix('_leftImg8bit')}_gtFine_labelIds.png"
        evaluation.append(Sample(images / frame, find(labels, *frame.parent.parts, name)))
    calibration = calibration or list_images(find(root, "cityscapes", "leftImg8bit", "train")).calibration(cfg)
    return Splits("cityscapes", list(calibration), evaluation, CLASS_NAMES)
