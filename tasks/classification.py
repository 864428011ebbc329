"""Image classification, scored by top-1 accuracy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from PIL.Image import Image
from torch import Tensor, nn

from quantlib.evaluation.intervals import Scores
from quantlib.evaluation.outputs import fidelity

from .data.images import open_image
from .data.splits import Sample, Splits
from .metrics import logits
from .metrics.predictions import METRICS
from .models import classifiers, labels
from .models.checkpoints import Checkpoint
from .task import Outcome, Task, column

_IMAGENET_CLASSES = 1000


def _imagenet_names() -> tuple[list[str], list[str]]:
    """Each class's synset, and its name in words."""
    from timm.data import ImageNetInfo

    imagenet = ImageNetInfo()
    return imagenet.label_names(), [text.split(",")[0] for text in imagenet.label_descriptions()]


def _prepare(transform: Callable[[Image], Tensor], upright: bool, samples: list[Sample]) -> Tensor:
    return torch.stack([transform(open_image(sample.input, upright=upright, view=sample.view)) for sample in samples])


class Classification(Task):
    batch_sizes = (8, 128)

    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        model, transform, names, self.protocol = classifiers.BUILDERS[cfg.model.library](cfg, checkpoint)
        self.use(model)
        self.prepare = partial(_prepare, transform, splits.name != "imagenet")
        if splits.is_labelled:
            names = labels.output_names(names or [""] * self._count_outputs(), cfg.model.labels)
            self.label_map = self._match_classes(names)
            outputs = [self.label_map.outputs[name] for name in splits.class_names]
            self.labels = np.array([outputs[sample.label] for sample in splits.evaluation])

    @torch.no_grad()
    def _count_outputs(self) -> int:
        batch = next(self.batches(self.splits.evaluation, [[0]]))
        return self.predict(self.model, batch).shape[1]

    def _match_classes(self, names: list[str]) -> labels.LabelMap:
        classes, given = self.splits.class_names, self.cfg.model.labels
        if len(names) == _IMAGENET_CLASSES and not given:
            for known in (names, *_imagenet_names()):
                if found := labels.by_name(classes, known):
                    return found
        return labels.match_folders(classes, self.splits.training_classes, names, given)

    def predict(self, model: nn.Module, batch: Tensor) -> Tensor:
        output = model(batch.clone())  # a user's model may normalize in place
        output = getattr(output, "logits", output)
        if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
            raise ValueError(f"{self.cfg.model.label} must return (batch, classes) logits, for two classes or more.")
        return output

    def outcomes(self, samples: list[Sample], batch: Any, output: Tensor, reference: Tensor) -> list[Outcome]:
        return logits.compare(output, reference)

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        scores = {}
        if self.splits.is_labelled:
            predictions = column(outcomes, "prediction")
            scores["top1"] = 100 * METRICS["accuracy"](self.labels, predictions, counts)
        return scores | fidelity(outcomes, counts)
