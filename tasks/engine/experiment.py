"""One model on one data set: what identifies its results, found without importing torch."""

import copy
import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from quantlib.recipes import Recipe

from .. import data, digests
from ..data.splits import Splits, digest_of
from ..errors import missing_extra
from ..models import checkpoints
from ..models.checkpoints import Checkpoint
from ..settings import flattened, plain
from ..store import slug
from . import code

_PACKAGES = ("quantlib-fp8", "torch", "torchvision", "numba", "numpy", "pillow", "timm", "transformers", "pycocotools")
_OPENMMLAB_PACKAGES = ("mmdet", "mmsegmentation", "mmengine", "mmcv", "mmcv-lite")
_SOFTWARE = "versions."
# They say where a file is, how to fit the work in memory, or what else to measure, and change no score.
_INCIDENTAL_SETTINGS = ("model.checkpoint", "model.sha256", "eval.memory_gb", "lm.by_block", "lm.tasks", "lm.questions")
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
    # All that decides a score but the recipe: each setting's value, and a digest of each other input's content.
    inputs: dict[str, Any]
    held_out: Splits | None = None  # what max_drop searches on
    loaded: dict[str, Any] = field(default_factory=dict)  # its task, once built, for each step that needs the model

    @classmethod
    def of(cls, cfg: DictConfig) -> "Experiment":
        task = cfg.model.task or _task_of(checkpoints.resolve(cfg, is_sample=True), cfg.data.path)
        if cfg.model.library == "openmmlab" and find_spec("mmengine") is None:
            raise missing_extra(cfg.model.label, "openmmlab")
        splits = data.read(cfg, task)
        checkpoint = checkpoints.resolve(cfg, splits.name == "sample")
        if splits.name == "sample" and cfg.model.library == "openmmlab" and "resize" not in cfg.model:
            with open_dict(cfg := copy.deepcopy(cfg)):
                cfg.model.resize = _SAMPLE_SIZES[task]
        contents = {"data": splits.digest, "checkpoint": checkpoint.revision, "model_code": code.of_model(cfg.model)}
        held_out = None
        if OmegaConf.select(cfg, "format.max_drop") is not None:
            held_out, splits = splits.halves(task == "perplexity")
        contents |= {"data": digests.of_data(held_out.digest, splits.digest)} if held_out else {}
        software = flattened(versions(cfg.model.library), _SOFTWARE)
        return cls(cfg, task, splits, checkpoint, _deciding_settings(cfg, task) | contents | software, held_out)

    def with_inputs(self, **inputs: str) -> "Experiment":
        return replace(self, inputs=self.inputs | inputs)

    @property
    def samples_digest(self) -> str:
        """Equal for experiments that are scored on the same samples, in the same order."""
        cfg = self.cfg
        windows: tuple[Any, ...] = (cfg.lm.window, cfg.lm.limit or cfg.eval.limit) if self.task == "perplexity" else ()
        windows += ("blank lines",) if windows and cfg.lm.blank_lines else ()
        return digests.of_data(self.splits.class_names, digest_of(self.splits.evaluation), windows)

    def key(self, recipe: Recipe) -> str:
        """Equal for results that differ only in the software that made them."""
        own = {name: value for name, value in self.inputs.items() if not name.startswith(_SOFTWARE)}
        return digests.of_data(own, self.splits.name, recipe.describe())

    def name(self, recipe: Recipe) -> str:
        """The result's name in the store."""
        return f"{self.prefix(recipe)}-{digests.of_data(self.key(recipe), self.inputs)}"

    def prefix(self, recipe: Recipe) -> str:
        """Of the names of this model's results on this data and in this recipe, whatever the other inputs."""
        return slug(self.cfg.model.label, self.splits.name, recipe.name)


def _deciding_settings(cfg: DictConfig, task: str) -> dict[str, Any]:
    groups = {group: plain(cfg[group]) for group in ("model", "seed", "dtype", "calibration", "eval")}
    if cfg.backend:
        groups |= {"backend": cfg.backend, "unit": plain(cfg.unit)}
    if task.startswith("text"):
        groups["glue"] = {"length": cfg.glue.length}
    if task == "perplexity":
        groups["lm"] = plain(cfg.lm)
    return {key: value for key, value in flattened(groups).items() if key not in _INCIDENTAL_SETTINGS}


@cache
def versions(library: str) -> dict[str, str]:
    found = {}
    for package in _PACKAGES + (_OPENMMLAB_PACKAGES if library == "openmmlab" else ()):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found | {"source": code.of_quantlib()}


def head_of(checkpoint: Checkpoint) -> str:
    """The class that a transformers checkpoint was saved from."""
    if not (path := (checkpoint.base or checkpoint.path) / "config.json").is_file():
        raise ValueError(f"{checkpoint.name} has no config.json, so it is not a transformers checkpoint.")
    return (json.loads(path.read_text(encoding="utf-8")).get("architectures") or [""])[0]


def _task_of(checkpoint: Checkpoint, own_data: str | None) -> str:
    head = head_of(checkpoint)
    for ending, task in _TASK_OF_HEAD.items():
        if head.endswith(ending):
            return task
    folder = checkpoint.base or checkpoint.path
    takes_images = any("image" in path.read_text(encoding="utf-8") for path in folder.glob("*processor_config.json"))
    has_audio = not takes_images and (folder / "preprocessor_config.json").exists()
    if has_audio:
        raise ValueError(f"{checkpoint.name} takes neither text nor images. Use quantlib from Python.")
    is_given_text = bool(own_data) and Path(str(own_data)).expanduser().is_file()
    return "image_features" if takes_images and not is_given_text else "text_features"
