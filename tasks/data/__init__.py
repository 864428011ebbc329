"""Readers that list a data set's samples. None imports torch, so a finished table returns at once."""

import sys
from collections.abc import Callable

from omegaconf import DictConfig

from ..errors import Unavailable
from . import cityscapes, coco, glue, imagenet, own, sample, wikitext
from .splits import Splits

# Each takes the configuration, the data root or None for the hub, and any calibration samples of the user's own.
_READERS: dict[str, Callable[..., Splits]] = {
    "classification": imagenet.read,
    "detection": coco.read,
    "segmentation": cityscapes.read,
    "text": glue.read,
    "perplexity": wikitext.read,
}
_ON_THE_HUB = {"auto": ("text", "perplexity"), "hub": ("text", "perplexity", "classification"), "sample": ()}
# A task without labels reads the standard set of another.
_BORROWED = {"text_features": "text", "image_features": "classification"}


def read(cfg: DictConfig, task: str) -> Splits:
    if task == "text":
        glue.task_name(cfg.glue.task)
    source = cfg.data.source
    if cfg.data.path and source != "sample":
        return own.read(cfg, task)
    if task in _BORROWED:
        return read(cfg, _BORROWED[task]).without_labels()
    calibration = own.read_calibration(cfg, task)
    if cfg.data.root and source == "auto":
        return _READERS[task](cfg, str(cfg.data.root), calibration)
    if task in _ON_THE_HUB[source]:
        try:
            return _READERS[task](cfg, None, calibration)
        except Unavailable as error:
            if source == "hub":
                raise
            print(f"{error} Using the embedded sample.", file=sys.stderr)
    return sample.read(cfg, task, calibration)
