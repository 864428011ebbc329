"""How each library's segmentation models are fed and called."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional

from quantlib.errors import unknown

from ..data.cityscapes import CLASS_NAMES
from ..settings import plain
from . import custom, openmmlab
from .checkpoints import Checkpoint

# SegFormer's published protocol on Cityscapes. Its hub processor would shrink each frame to 512x512.
_CITYSCAPES_WINDOW = 1024
_STRIDE_PER_WINDOW = 0.75
_MAX_SIDE = 2048


class Segmenter(ABC):
    """Holds no model, so that it can go to worker processes and serve quantized copies."""

    class_names: tuple[str, ...] = ()

    @abstractmethod
    def __call__(self, images: list[Image]) -> dict[str, Any]:
        """A batch from images of one size."""

    @abstractmethod
    def predict(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        """Logits by image, class, row and column."""

    @abstractmethod
    def protocol(self) -> dict[str, Any]: ...

    def run_layers(self, model: nn.Module, batch: dict[str, Any]) -> Any:
        return self.predict(model, batch)


class _Custom(Segmenter):
    def __init__(self, options: DictConfig) -> None:
        self.options = OmegaConf.create(OmegaConf.to_container(options, resolve=True))

    def __call__(self, images: list[Image]) -> dict[str, Any]:
        return {"pixels": torch.stack([custom.preprocess(self.options, image) for image in images])}  # type: ignore[arg-type]

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        output = model(batch["pixels"].clone())  # a user's model may normalize in place
        if isinstance(output, Mapping):
            output = output.get("out", output.get("logits"))
        elif isinstance(output, tuple | list):
            output = output[0]
        if not isinstance(output, Tensor) or output.ndim != 4:
            raise ValueError(f"{type(model).__name__} must return logits of shape (images, classes, height, width).")
        return output

    def protocol(self) -> dict[str, Any]:
        size = self.options.size  # type: ignore[union-attr]
        return {"input_size": plain(size) or "original"}


class _Transformers(Segmenter):
    """Whole images at the processor's size."""

    def __init__(self, processor: Any, class_names: tuple[str, ...]) -> None:
        self.processor, self.class_names = processor, class_names

    def __call__(self, images: list[Image]) -> dict[str, Any]:
        return {"pixels": self.processor(images=images, return_tensors="pt")["pixel_values"]}

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        return model(pixel_values=batch["pixels"]).logits

    def protocol(self) -> dict[str, Any]:
        return {"input_size": {key: value for key, value in dict(self.processor.size).items() if value}}


class _SlidingTransformers(_Transformers):
    """Overlapping square windows at the image's own size, with their logits averaged."""

    def __init__(self, processor: Any, class_names: tuple[str, ...], window: int) -> None:
        super().__init__(processor, class_names)
        processor.do_resize = processor.do_center_crop = False
        self.window, self.stride = window, round(window * _STRIDE_PER_WINDOW)

    def __call__(self, images: list[Image]) -> dict[str, Any]:
        for image in images:
            image.thumbnail((_MAX_SIDE, _MAX_SIDE))
        return super().__call__(images)

    def _windows(self, pixels: Tensor) -> Iterator[tuple[Any, ...]]:
        lasts = [max(side - self.window, 0) for side in pixels.shape[2:]]
        for corner in product(*([*range(0, last, self.stride), last] for last in lasts)):
            yield ..., *(slice(start, start + self.window) for start in corner)

    def run_layers(self, model: nn.Module, batch: dict[str, Any]) -> Any:
        return [model(pixel_values=batch["pixels"][window]).logits for window in self._windows(batch["pixels"])]

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        pixels = batch["pixels"]
        total = torch.zeros(len(pixels), len(self.class_names), *pixels.shape[2:], device=pixels.device)
        visits = torch.zeros_like(total[0, 0])
        for window, logits in zip(self._windows(pixels), self.run_layers(model, batch), strict=True):
            total[window] += functional.interpolate(logits.float(), visits[window].shape, mode="bilinear")
            visits[window] += 1
        return total.div_(visits)

    def protocol(self) -> dict[str, Any]:
        return {"input_size": f"original, up to {_MAX_SIDE}", "window": self.window, "stride": self.stride}


class _OpenMMLab(Segmenter):
    def __init__(self, pipeline: openmmlab.Pipeline) -> None:
        self.pipeline, self.class_names = pipeline, pipeline.class_names

    def __call__(self, images: list[Image]) -> dict[str, Any]:
        return self.pipeline(images)

    def run_layers(self, model: nn.Module, batch: dict[str, Any]) -> Any:
        return self.pipeline.run_layers(model, batch)

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        return torch.stack([sample.seg_logits.data for sample in self.pipeline.predict(model, batch)])

    def protocol(self) -> dict[str, Any]:
        return self.pipeline.protocol()


def _load_transformers(cfg: DictConfig, checkpoint: Checkpoint, on_cityscapes: bool) -> tuple[nn.Module, Segmenter]:
    import transformers

    from . import hf

    model: Any = hf.build(transformers.AutoModelForSemanticSegmentation, checkpoint)
    processor = hf.image_processor(checkpoint)
    names = tuple(model.config.id2label[index] for index in range(model.config.num_labels))
    is_for_cityscapes = on_cityscapes or names == CLASS_NAMES
    window = cfg.model.get("window", _CITYSCAPES_WINDOW if is_for_cityscapes else None)
    if window:
        return model, _SlidingTransformers(processor, names, window)
    if on_cityscapes and getattr(processor, "do_center_crop", False):
        raise ValueError(f"{checkpoint.name} crops its input, so it would not line up with labels. Set model.window.")
    return model, _Transformers(processor, names)


def load(cfg: DictConfig, checkpoint: Checkpoint, on_cityscapes: bool) -> tuple[nn.Module, Segmenter]:
    if cfg.model.library == "transformers":
        return _load_transformers(cfg, checkpoint, on_cityscapes)
    if cfg.model.library == "openmmlab":
        model, pipeline = openmmlab.build("mmseg", cfg, checkpoint)
        return model, _OpenMMLab(pipeline)
    if cfg.model.library == "custom":
        if on_cityscapes and isinstance(cfg.model.image.size, int):
            raise ValueError("A centre crop would not line up with labels. Set model.image.size to [height, width].")
        return custom.build(cfg, checkpoint), _Custom(cfg.model.image)
    raise unknown("library for segmentation", cfg.model.library, ("transformers", "openmmlab", "custom"))
