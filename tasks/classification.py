"""Image classification, scored by top-1 accuracy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from PIL.Image import Image
from torch import Tensor, nn

from .data.images import open_image
from .data.splits import Sample, Splits
from .metrics import logits
from .metrics.bootstrap import Scores
from .metrics.predictions import METRICS
from .models import classifiers, labels
from .models.checkpoints import Checkpoint
from .task import Task


def _prepare(transform: Callable[[Image], Tensor], upright: bool, samples: list[Sample]) -> Tensor:
    return torch.stack([transform(open_image(sample.input, upright=upright)) for sample in samples])


class Classification(Task):
    batch_sizes = (8, 128)

    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        model, transform, names, self.protocol = classifiers.BUILDERS[cfg.model.library](cfg, checkpoint)
        self.use(model)
        self.prepare = partial(_prepare, transform, splits.name != "imagenet")
        if splits.is_labelled:
            if not names:
                with torch.no_grad():
                    width = self.predict(self.model, next(self.batches(splits.evaluation, [[0]]))).shape[1]
                names = [str(output) for output in range(width)]
            outputs = self._outputs_of_classes(labels.output_names(names, cfg.model.labels))
            self.labels = np.array([outputs[sample.label] for sample in splits.evaluation])

    def _outputs_of_classes(self, names: list[str]) -> list[int]:
        classes = self.splits.class_names
        if (found := labels.by_name(classes, names)) is not None:
            return found
        if len(names) == 1000:
            from timm.data import ImageNetInfo

            imagenet = ImageNetInfo()
            for known in (imagenet.label_names(), [text.split(",")[0] for text in imagenet.label_descriptions()]):
                if (found := labels.by_name(classes, known)) is not None:
                    return found
        if len(classes) == len(names) and labels.are_placeholders(names):
            return list(range(len(names)))  # sorted folders, as torchvision numbers them in training
        raise labels.mismatch(classes, names)

    def predict(self, model: nn.Module, batch: Tensor) -> Tensor:
        output = model(batch)
        output = getattr(output, "logits", output)
        if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
            raise ValueError(f"{self.cfg.model.label} must return (batch, classes) logits, for two classes or more.")
        return output

    def outcomes(self, samples: list[Sample], batch: Any, output: Tensor, reference: Tensor) -> list[logits.Outcome]:
        return logits.compare(output, reference)

    def score(self, outcomes: list[logits.Outcome], counts: np.ndarray) -> Scores:
        scores = {}
        if self.splits.is_labelled:
            predictions = np.array([outcome.prediction for outcome in outcomes])
            scores["top1"] = 100 * METRICS["accuracy"](self.labels, predictions, counts)
        return scores | logits.fidelity(outcomes, counts)
