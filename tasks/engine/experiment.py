"""One model on one data set: what identifies its results, found without importing torch."""

import copy
import json
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import xxhash
from omegaconf import DictConfig, open_dict

import quantlib
from quantlib.recipes import Recipe

from .. import data
from ..data.splits import Splits, stamp
from ..errors import missing_extra
from ..models import checkpoints
from ..models.checkpoints import Checkpoint
from ..settings import plain
from ..store import slug

_PACKAGES = ("quantlib-fp8", "torch", "torchvision", "numba", "numpy", "pillow", "timm", "transformers", "pycocotools")
_OPENMMLAB_PACKAGES = ("mmdet", "mmsegmentation", "mmengine", "mmcv", "mmcv-lite")
# At their own sizes these models would take a CPU minutes a photo, and the sample is meant to be quick.
_SAMPLE_SIZES = {"detection": [640, 640], "segmentation": [512, 256]}
# By the end of a transformers checkpoint's class name.
_TASK_OF_HEAD = {
    "ImageClassification": "classification",
    "ImageClassificationWithTeacher": "classification",
    "ObjectDetection": "detection",
    "SemanticSegmentation": "segmentation",
    "SequenceClassification": "text",
    "MaskedLM": "text",
    "CausalLM": "perplexity",
    "LMHeadModel": "perplexity",
}


@dataclass(frozen=True)
class Experiment:
    cfg: DictConfig
    task: str
    splits: Splits
    checkpoint: Checkpoint
    identity: str  # a digest of the settings, the checkpoint and the samples

    @classmethod
    def of(cls, cfg: DictConfig) -> "Experiment":
        task = cfg.model.task or _task_of(checkpoints.resolve(cfg, is_sample=True))
        if cfg.model.library == "openmmlab" and find_spec("mmengine") is None:
            raise missing_extra(cfg.model.label, "openmmlab")
        splits = data.read(cfg, task)
        checkpoint = checkpoints.resolve(cfg, splits.name == "sample")
        if splits.name == "sample" and cfg.model.library == "openmmlab" and "resize" not in cfg.model:
            with open_dict(cfg := copy.deepcopy(cfg)):
                cfg.model.resize = _SAMPLE_SIZES[task]
        settings = {key: plain(cfg[key]) for key in ("model", "seed", "device", "dtype", "calibration")}
        settings["model"] = {key: value for key, value in settings["model"].items() if key != "checkpoint"}
        settings["eval"] = {key: value for key, value in cfg.eval.items() if key != "memory_gb"}
        settings["task"] = [
            task,
            cfg.glue.length if task == "text" else plain(cfg.lm) if task == "perplexity" else None,
        ]
        samples = [[(s.input, s.label, s.part) for s in split] for split in (splits.calibration, splits.evaluation)]
        sources = [checkpoint.revision, _own_code(cfg.model), splits.name, splits.class_names, samples]
        return cls(cfg, task, splits, checkpoint, _digest(settings, sources))

    def key(self, recipe: Recipe) -> str:
        return _digest(self.identity, recipe.describe())

    def name(self, recipe: Recipe) -> str:
        """The result's name in the store."""
        digest = _digest(self.key(recipe), source_digest(), versions(self.cfg.model.library))
        return slug(self.cfg.model.label, self.splits.name, recipe.name, digest)


def _digest(*parts: Any) -> str:
    def fallback(value: Any) -> Any:
        return stamp(value) if isinstance(value, Path) else repr(value)

    return xxhash.xxh3_64_hexdigest(json.dumps(parts, default=fallback).encode())


@cache
def source_digest() -> str:
    """Of the code that computes results. The code that only shows them is left out."""
    roots = Path(quantlib.__file__).parent, Path(__file__).parents[1]
    files = [
        path for root in roots for path in sorted(root.rglob("*.py")) if path.parent.name not in ("reports", "mac")
    ]
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in files))


def _own_code(model: DictConfig) -> list[str]:
    """A digest of the user's config file, module or package that defines the model."""
    if model.library == "openmmlab" and (config := Path(model.name).expanduser()).is_file():
        return [xxhash.xxh3_64_hexdigest(config.read_bytes())]
    target = model.get("_target_")
    if not target or target.startswith("quantlib_tasks."):
        return []
    if "" not in sys.path:
        sys.path.append("")  # so that a model in the current folder can be named
    if (spec := find_spec(top := target.partition(".")[0])) is None:
        raise ValueError(f"model._target_: there is no module named {top!r} here or among the installed ones.")
    folders = spec.submodule_search_locations or []
    files = [path for folder in folders for path in sorted(Path(folder).rglob("*.py"))] or [Path(str(spec.origin))]
    return [xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in files if path.is_file()]


@cache
def versions(library: str) -> dict[str, str]:
    found = {}
    for package in _PACKAGES + (_OPENMMLAB_PACKAGES if library == "openmmlab" else ()):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def head_of(checkpoint: Checkpoint) -> str:
    """The class that a transformers checkpoint was saved from."""
    if not (path := (checkpoint.base or checkpoint.path) / "config.json").is_file():
        raise ValueError(f"{checkpoint.name} has no config.json, so it is not a transformers checkpoint.")
    return (json.loads(path.read_text(encoding="utf-8")).get("architectures") or [""])[0]


def _task_of(checkpoint: Checkpoint) -> str:
    head = head_of(checkpoint)
    for ending, task in _TASK_OF_HEAD.items():
        if head.endswith(ending):
            return task
    raise ValueError(f"{checkpoint.name} is a {head or 'model'}, for which there is no task. Use quantlib from Python.")
