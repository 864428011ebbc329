"""Models from mmdet and mmsegmentation, with the test pipelines in their configs."""

import importlib
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf
from PIL.Image import Image
from torch import nn

from quantlib.errors import unknown

from ..errors import Unavailable, first_line, missing_extra
from . import mmcv_ops, openmmlab_weights
from .checkpoints import Checkpoint
from .weights import load_weights

_SAMPLE_CLASSES = {"mmdet": "DetDataSample", "mmseg": "SegDataSample"}
# UNet and SegFormer refuse other sizes. Cityscapes' frames need no padding.
_SEGMENTATION_SIZE_DIVISOR = 32


def _quietly() -> warnings.catch_warnings:
    """These releases use much that torch has since deprecated, which a user can do nothing about."""
    return warnings.catch_warnings(action="ignore")


@cache
def require(package: str) -> ModuleType:
    """Import mmdet or mmseg, or say how to install what is missing."""
    try:
        with _quietly():
            mmcv_ops.provide()
            for part in ("datasets", "models", "registry", "structures"):
                importlib.import_module(f"{package}.{part}")
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        raise missing_extra(f"Importing {missing}", "openmmlab") from error
    except ImportError as error:
        if "cannot open shared object file" not in str(error):
            raise
        raise Unavailable(
            f"OpenCV needs {str(error).partition(':')[0]}, which this machine lacks. Use its build for servers: "
            "pip install --force-reinstall --no-deps opencv-python-headless"
        ) from error
    return importlib.import_module(package)


def _build(package: str, registry: str, options: dict[str, Any]) -> Any:
    registries = require(package).registry
    from mmengine.registry import DefaultScope

    with DefaultScope.overwrite_default_scope(package), _quietly():
        return getattr(registries, registry).build(options)


def read_config(package: str, options: DictConfig) -> Any:
    """`model.name`, a file or a path among the package's own configs, with `model.overrides` merged in."""
    # By path, because mmengine's `mmdet::` names need pkg_resources, which setuptools has dropped.
    shipped = Path(require(package).__path__[0]) / ".mim" / "configs"
    from mmengine.config import Config

    path = Path(options.name).expanduser()
    if not path.is_file() and not (path := shipped / options.name).is_file():
        raise unknown(f"{package} config", options.name, (str(p.relative_to(shipped)) for p in shipped.glob("*/*.py")))
    try:
        config = Config.fromfile(path)
    except (OSError, SyntaxError, ImportError) as error:
        raise ValueError(f"Cannot read {path}: {first_line(error)}") from error
    if options.get("overrides"):
        config.merge_from_dict(OmegaConf.to_container(options.overrides, resolve=True))
    return config


def build_untrained(package: str, config: Any) -> nn.Module:
    """Without `init_weights()`, which downloads a backbone, and without the head that only training runs."""
    options = {key: value for key, value in config.model.items() if key not in ("auxiliary_head", "pretrained")}
    return _build(package, "MODELS", options)


@dataclass(frozen=True)
class Pipeline:
    """A config's preprocessing and way of calling its model, as plain data that a worker process can take."""

    package: str
    transforms: list[dict[str, Any]]
    preprocessor: dict[str, Any]
    test_options: dict[str, Any]
    class_names: tuple[str, ...]

    def __call__(self, images: list[Image]) -> dict[str, Any]:
        transforms = [_build(self.package, "TRANSFORMS", options) for options in self.transforms]
        packed = []
        for image in images:
            bgr = np.ascontiguousarray(np.asarray(image)[..., ::-1])
            item = {"img": bgr, "img_shape": bgr.shape[:2], "ori_shape": bgr.shape[:2], "img_id": 0, "img_path": ""}
            for transform in transforms:
                item = transform(item)
            packed.append(item)
        collated = {key: [item[key] for item in packed] for key in ("inputs", "data_samples")}
        batch = _build(self.package, "MODELS", self.preprocessor)(collated)
        metadata = [sample.metainfo for sample in batch["data_samples"]]
        if self.package == "mmseg":  # stop the logits at the input's size: a photo's own can take gigabytes
            metadata = [{**entry, "ori_shape": entry["img_shape"]} for entry in metadata]
        return {"pixels": batch["inputs"], "metadata": metadata}

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[Any]:
        return self._run(model, batch, "predict")

    def run_layers(self, model: nn.Module, batch: dict[str, Any]) -> Any:
        """Every layer on the inputs that `predict` gives it, without the final NMS or upsampling."""
        return self._run(model, batch, "predict" if self.test_options.get("mode") == "slide" else "tensor")

    def _run(self, model: nn.Module, batch: dict[str, Any], mode: str) -> Any:
        kind = getattr(require(self.package).structures, _SAMPLE_CLASSES[self.package])
        # New ones for each call, since the model writes its results into them.
        samples = [kind(metainfo=entry) for entry in batch["metadata"]]
        with _quietly():
            return model(batch["pixels"], samples, mode=mode)

    def protocol(self) -> dict[str, Any]:
        scales = [list(options["scale"]) for options in self.transforms if "scale" in options]
        nms = {"nms": mmcv_ops.provide()} if self.package == "mmdet" else {}
        return {"input_size": scales[-1] if scales else "original", "test_cfg": self.test_options, **nms}


def read_pipeline(package: str, config: Any, size: Any = None) -> Pipeline:
    plain = config.to_dict()
    dataset = plain["test_dataloader"]["dataset"]
    # The caller decodes images and reads labels, the same way for every model.
    transforms = [options for options in dataset["pipeline"] if not options["type"].startswith("Load")]
    if size:
        transforms = [{**options, "scale": tuple(size)} if "scale" in options else options for options in transforms]
    preprocessor = plain["model"]["data_preprocessor"]
    if package == "mmseg":
        preprocessor = {"test_cfg": {"size_divisor": _SEGMENTATION_SIZE_DIVISOR}, **preprocessor}
    facts = dataset.get("metainfo") or require(package).registry.DATASETS.get(dataset["type"]).METAINFO
    return Pipeline(package, transforms, preprocessor, plain["model"].get("test_cfg") or {}, tuple(facts["classes"]))


def build(package: str, cfg: DictConfig, checkpoint: Checkpoint) -> tuple[nn.Module, Pipeline]:
    """`package` is mmdet or mmseg."""
    config = read_config(package, cfg.model)
    model = build_untrained(package, config)
    load_weights(model, openmmlab_weights.read(checkpoint.path), checkpoint.path)
    return model, read_pipeline(package, config, cfg.model.get("resize"))
