"""Semantic segmentation, scored by mean IoU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional

from quantlib.evaluation.intervals import Scores, mean
from quantlib.evaluation.outputs import kl_divergence

from .data.cityscapes import IGNORED, read_train_ids
from .data.images import open_image
from .data.splits import Sample, Splits
from .dense import UNMATCHED, DenseTask
from .models import segmenters
from .models.checkpoints import Checkpoint
from .task import Outcome, column

# Logits are compared in strips of this many rows, which keeps the temporaries in cache.
_STRIP_ROWS = 16


def _prepare(preprocess: Callable[[list[Image]], dict[str, Any]], samples: list[Sample]) -> dict[str, Any]:
    images = [open_image(sample.input) for sample in samples]
    labels = [_read_label(sample, image) for sample, image in zip(samples, images, strict=True) if sample.label]
    return {**preprocess(images), "labels": labels}


def _read_label(sample: Sample, image: Image) -> Tensor:
    label = read_train_ids(sample.label)
    if label.shape[::-1] != image.size:
        raise ValueError(f"{sample.label} is {label.shape[::-1]} pixels, but its image is {image.size}.")
    return torch.from_numpy(label)


def _best_class(logits: Tensor) -> Tensor:
    return logits.max(0).indices  # several times faster on the CPU than argmax


def _count_pixels(logits: Tensor, label: Tensor) -> np.ndarray:
    """For each class, how many pixels are correct, labelled and predicted."""
    if logits.shape[1:] != label.shape:
        logits = functional.interpolate(logits[None].float(), label.shape, mode="bilinear")[0]
    classes = len(logits)
    pairs = label.long() * classes + _best_class(logits)
    # The ignored pixels fall in the last row.
    confusion = pairs.flatten().bincount(minlength=(IGNORED + 1) * classes).view(-1, classes)[:classes]
    return torch.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)]).cpu().numpy()


def _compare(logits: Tensor, reference: Tensor) -> tuple[float, float]:
    """The share of pixels that keep their class, and their mean KL."""
    rows = _STRIP_ROWS if logits.is_cpu else logits.shape[1]
    strips = list(zip(logits.split(rows, 1), reference.split(rows, 1), strict=True))
    same = sum((_best_class(ours) == _best_class(theirs)).sum().item() for ours, theirs in strips)
    kl = sum(kl_divergence(ours, theirs, axis=0).sum().item() for ours, theirs in strips)
    return same / logits[0].numel(), kl / logits[0].numel()


class Segmentation(DenseTask):
    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        model, self.segmenter = segmenters.load(cfg, checkpoint, splits.is_labelled)
        self.use(model)
        self.prepare = partial(_prepare, self.segmenter)
        self.protocol = self.segmenter.protocol()
        self.class_names = cfg.model.labels or self.segmenter.class_names
        if splits.is_labelled:
            self.channels = self._channels(len(self.segmenter.class_names) or self._count_outputs())

    @torch.no_grad()
    def _count_outputs(self) -> int:
        batch = next(self.batches(self.splits.evaluation, [[0]]))
        return self.segmenter.predict(self.model, batch).shape[1]

    def _channels(self, outputs: int) -> list[int]:
        """The output that scores each of the data's classes."""
        if len(self.class_names) > outputs:
            raise ValueError(f"model.labels has {len(self.class_names)} names for {outputs} classes.")
        classes = range(len(self.splits.class_names))
        # Many models have one more output, last, for the ignored pixels.
        conventional = [*classes, UNMATCHED] if outputs - len(classes) in (0, 1) else None
        matched = self.match_classes(self.class_names, conventional)
        return [matched.index(class_) for class_ in classes]

    def predict(self, model: nn.Module, batch: Any) -> Tensor:
        """Logits at the model's own resolution, in the data's class order if it has labels."""
        logits = self.segmenter.predict(model, batch)
        if not self.splits.is_labelled:
            return logits
        if self.channels == list(range(len(self.channels))):
            return logits[:, : len(self.channels)]  # a view, where indexing would copy
        return logits[:, self.channels]

    def calibrate_on(self, model: nn.Module, batch: Any) -> Any:
        return self.segmenter.run_layers(model, batch)

    def outcomes(self, samples: list[Sample], batch: Any, output: Tensor, reference: Tensor) -> list[Outcome]:
        outcomes = []
        for index, logits in enumerate(output):
            pixels = _count_pixels(logits, batch["labels"][index]) if batch["labels"] else None
            agreement, kl = (1.0, 0.0) if output is reference else _compare(logits, reference[index])
            outcomes.append({"pixels": pixels, "agreement": agreement, "kl": kl})
        return outcomes

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        scores = {}
        if self.splits.is_labelled:
            pixels = np.stack([outcome["pixels"] for outcome in outcomes], 1)
            correct, labelled, predicted = counts @ pixels.astype(np.float64)
            iou = correct / np.maximum(labelled + predicted - correct, 1)  # 0 for a class that the labels lack
            scores["miou"] = 100 * iou.sum(1) / np.maximum((labelled > 0).sum(1), 1)
            scores["pixel_accuracy"] = 100 * correct.sum(1) / np.maximum(labelled.sum(1), 1)
        scores["agreement"] = 100 * mean(column(outcomes, "agreement"), counts)
        scores["kl"] = mean(column(outcomes, "kl"), counts)
        return scores
