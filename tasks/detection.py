"""Object detection, scored by COCO's box mAP."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from PIL.Image import Image
from torch import nn

from quantlib.evaluation.intervals import Scores
from quantlib.evaluation.outputs import distances, fidelity, parts_of

from .data.boxes import Detections
from .data.coco import CATEGORY_IDS
from .data.images import open_image
from .data.splits import Sample, Splits
from .dense import DenseTask
from .metrics.average_precision import Matches, best, match, mean_average_precision
from .models import detectors
from .models.checkpoints import Checkpoint
from .models.detectors import Prediction
from .models.labels import output_names
from .task import Outcome

# FP32's detections from this score up are the truth that `agreement` is measured against.
CONFIDENT = 0.3
# COCO models have an output for each annotated category, or for each id.
_CONVENTIONAL_IDS = {80: CATEGORY_IDS, 91: tuple(range(91))}


def _prepare(preprocess: Callable[[list[Image]], Any], samples: list[Sample]) -> Any:
    return preprocess([open_image(sample.input) for sample in samples])


def _match_reference(detections: Detections, reference: Detections) -> Matches:
    # A box with no area overlaps nothing, not even itself.
    detections, reference = (found[found.boxes[:, 2:].min(1) > 0] for found in (detections, reference))
    return match(detections, best(reference[reference.scores >= CONFIDENT]).as_annotations())


def _agreement(matches: list[Matches], counts: np.ndarray) -> np.ndarray:
    """Where FP32 is confident of nothing, mAP is undefined, and a model agrees if it is confident of nothing too."""
    has_truth = counts @ np.array([len(image["objects"]) for image in matches]) > 0
    is_silent = counts @ np.array([(image["scores"] >= CONFIDENT).sum() for image in matches]) == 0
    return np.where(has_truth, mean_average_precision(matches, counts).mean(1), is_silent)


class Detection(DenseTask):
    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        model, self.detector = detectors.load(cfg, checkpoint)
        self.use(model)
        self.prepare = partial(_prepare, self.detector)
        self.protocol = {**self.detector.protocol(), "agreement_score_threshold": CONFIDENT}
        if splits.is_labelled:
            names = output_names(self.detector.class_names, cfg.model.labels)
            self.category_ids = np.array(self.match_classes(names, _CONVENTIONAL_IDS.get(len(names))))

    def predict(self, model: nn.Module, batch: Any) -> list[Prediction]:
        return self.detector.predict(model, batch)

    def calibrate_on(self, model: nn.Module, batch: Any) -> Any:
        return self.detector.run_layers(model, batch)

    def outcomes(
        self, samples: list[Sample], batch: Any, output: list[Prediction], reference: list[Prediction]
    ) -> list[Outcome]:
        return [self._outcome(*triple) for triple in zip(samples, output, reference, strict=True)]

    def _outcome(self, sample: Sample, prediction: Prediction, reference: Prediction) -> Outcome:
        found, with_labels, queries = prediction.detections, None, None
        if sample.label is not None:
            with_labels = match(Detections(found.boxes, found.scores, self.category_ids[found.classes]), sample.label)
        if prediction.query_logits is not None and reference.query_logits is not None:
            [queries] = distances(parts_of(prediction.query_logits, 1), parts_of(reference.query_logits, 1), 1)
        with_reference = _match_reference(found, reference.detections)
        return {"with_labels": with_labels, "with_reference": with_reference, "queries": queries}

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        scores = {}
        if labelled := [outcome["with_labels"] for outcome in outcomes if outcome["with_labels"]]:
            by_threshold = 100 * mean_average_precision(labelled, counts)
            scores = {"map": by_threshold.mean(1), "map50": by_threshold[:, 0]}
        scores["agreement"] = 100 * _agreement([outcome["with_reference"] for outcome in outcomes], counts)
        if outcomes[0]["queries"] is not None:
            of_queries = fidelity([outcome["queries"] for outcome in outcomes], counts)
            scores |= {metric: of_queries[metric] for metric in ("kl", "output_error")}
        return scores
