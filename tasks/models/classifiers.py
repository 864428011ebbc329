"""Image classifiers, each with the preprocessing that belongs to its weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig
from PIL.Image import Image
from torch import Tensor, nn

from quantlib.errors import unknown

from ..settings import plain
from .checkpoints import Checkpoint
from .weights import load_weights, read_weights


class Classifier(NamedTuple):
    model: nn.Module
    transform: Callable[[Image], Tensor]
    class_names: list[str]  # empty if the model does not say
    protocol: dict[str, Any]


def _from_timm(cfg: DictConfig, checkpoint: Checkpoint) -> Classifier:
    import timm

    if checkpoint.path.is_dir():
        model = timm.create_model(f"local-dir:{checkpoint.path}", pretrained=True)
    elif checkpoint.base:
        model = _timm_from_file(f"local-dir:{checkpoint.base}", checkpoint.path)
    else:
        name = str(cfg.model.name).removeprefix("timm/")
        if not timm.is_model(name):
            raise unknown("timm model", name, timm.list_models())
        model = _timm_from_file(name, checkpoint.path)
    options = timm.data.resolve_model_data_config(model)
    names = model.pretrained_cfg.get("label_names") or []
    if len(names) != model.num_classes:  # they are those of a head that has been replaced
        names = []
    protocol = {key: options[key] for key in ("input_size", "crop_pct", "interpolation")}
    return Classifier(model, timm.data.create_transform(**options), names, protocol)


def _timm_from_file(name: str, path: Path) -> Any:
    """With as many classes as the file's head has."""
    import timm

    model, weights = timm.create_model(name), read_weights(path)
    head = weights.get(f"{model.pretrained_cfg.get('classifier')}.weight")
    if head is not None and len(head) != model.num_classes:
        model = timm.create_model(name, num_classes=len(head))
    load_weights(model, weights, path)
    return model


def _pixels(processor: Any, image: Image) -> Tensor:
    return processor(image, return_tensors="pt").pixel_values[0]


def _from_transformers(cfg: DictConfig, checkpoint: Checkpoint) -> Classifier:
    import transformers

    from . import hf

    model = hf.build(transformers.AutoModelForImageClassification, checkpoint)
    processor = hf.image_processor(checkpoint)
    return Classifier(
        model, partial(_pixels, processor), hf.class_names(model), {"processor": type(processor).__name__}
    )


def _custom(cfg: DictConfig, checkpoint: Checkpoint) -> Classifier:
    from . import custom

    image = cfg.model.image
    return Classifier(custom.build(cfg, checkpoint), partial(custom.preprocess, image), [], plain(image))


BUILDERS = {"timm": _from_timm, "transformers": _from_transformers, "custom": _custom}
