"""Readers that list a data set's samples. None imports torch, so a finished table returns at once."""

import sys

from omegaconf import DictConfig

from ..errors import Unavailable
from . import cityscapes, coco, glue, imagenet, own, sample, wikitext
from .splits import Splits

_READERS = {
    "classification": imagenet.read,
    "detection": coco.read,
    "segmentation": cityscapes.read,
    "text": glue.read,
    "perplexity": wikitext.read,
}
_ON_THE_HUB = {"auto": ("text", "perplexity"), "hub": ("text", "perplexity", "classification")}


def read(cfg: DictConfig, task: str) -> Splits:
    if task == "text":
        glue.task_name(cfg.glue.task)
    if cfg.data.source == "sample":
        return sample.read(cfg, task)
    if cfg.data.path:
        return own.read(cfg, task)
    if cfg.data.root and cfg.data.source == "auto":
        return _READERS[task](cfg, str(cfg.data.root))
    if task in _ON_THE_HUB[cfg.data.source]:
        try:
            return _READERS[task](cfg, None)  # type: ignore[arg-type]
        except Unavailable as error:
            if cfg.data.source == "hub":
                raise
            print(f"{error} Using the embedded sample.", file=sys.stderr)
    return sample.read(cfg, task)
