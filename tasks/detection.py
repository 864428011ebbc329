"""Object detection, scored by COCO's box mAP."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from PIL.Image import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quantlib.errors import unknown

from .data.coco import CATEGORY_IDS
from .data.images import open_image
from .data.splits import Sample, Splits
from .dense import DenseTask
from .metrics.average_precision import Detections, Matches, match, mean_average_precision
from .metrics.bootstrap import Scores, mean
from .metrics.logits import kl_divergence
from .models import openmmlab
from .models.checkpoints import Checkpoint
from .models.labels import output_names

# FP32's detections from this score up are the truth that `agreement` is measured against.
CONFIDENT = 0.3
# COCO models have an output for each annotated category, or for each id.
_CONVENTIONAL_IDS = {80: CATEGORY_IDS, 91: tuple(range(91))}


@dataclass(frozen=True)
class Prediction:
    detections: Detections
    query_logits: Tensor | None = None  # where each of a fixed set of queries has a distribution over classes


@dataclass(frozen=True)
class Outcome:
    with_labels: Matches | None
    with_reference: Matches
    kl: float | None


def _detections(corners: Tensor, scores: Tensor, classes: Tensor) -> Detections:
    boxes = corners.cpu().double().numpy()
    boxes = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)
    found = Detections(boxes, scores.cpu().float().numpy(), classes.cpu().numpy())
    return found[np.isfinite(boxes).all(1) & np.isfinite(found.scores)]


class _Transformers:
    def __init__(self, processor: Any, config: Any) -> None:
        self.processor = processor
        self.class_names = tuple(config.id2label[index] for index in range(config.num_labels))

    def __call__(self, images: list[Image]) -> dict[str, Any]:
        inputs = dict(self.processor(images=images, return_tensors="pt"))
        return {"inputs": inputs, "sizes": [(image.height, image.width) for image in images]}

    def run_layers(self, model: nn.Module, batch: dict[str, Any]) -> Any:
        return model(**batch["inputs"])

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[Prediction]:
        output = tree_map_only(Tensor, Tensor.float, self.run_layers(model, batch))
        results = self.processor.post_process_object_detection(output, threshold=0, target_sizes=batch["sizes"])
        # DETR's softmax has one more class, for no object. Its successors score each class alone.
        is_softmax = output.logits.shape[-1] == len(self.class_names) + 1
        return [
            Prediction(_detections(result["boxes"], result["scores"], result["labels"]), logits if is_softmax else None)
            for result, logits in zip(results, output.logits, strict=True)
        ]

    def protocol(self) -> dict[str, Any]:
        return {"input_size": {key: value for key, value in dict(self.processor.size).items() if value}, "nms": "none"}


class _OpenMMLab:
    def __init__(self, pipeline: openmmlab.Pipeline) -> None:
        self.pipeline, self.class_names = pipeline, pipeline.class_names
        self.run_layers, self.protocol = pipeline.run_layers, pipeline.protocol

    def __call__(self, images: list[Image]) -> dict[str, Any]:
        return self.pipeline(images)

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[Prediction]:
        results = [sample.pred_instances for sample in self.pipeline.predict(model, batch)]
        return [Prediction(_detections(result.bboxes, result.scores, result.labels)) for result in results]


def _load(cfg: DictConfig, checkpoint: Checkpoint) -> tuple[nn.Module, _Transformers | _OpenMMLab]:
    if cfg.model.library == "transformers":
        import transformers

        from .models import hf

        model = hf.build(transformers.AutoModelForObjectDetection, checkpoint)
        return model, _Transformers(
            transformers.AutoImageProcessor.from_pretrained(hf.files(checkpoint), trust_remote_code=False), model.config
        )
    if cfg.model.library == "openmmlab":
        if cfg.dtype != "float32":
            raise ValueError(
                f"mmdet would compute box coordinates in {cfg.dtype}, which ruins them. Use dtype=float32."
            )
        model, pipeline = openmmlab.build("mmdet", cfg, checkpoint)
        return model, _OpenMMLab(pipeline)
    raise unknown("library for detection", cfg.model.library, ("transformers", "openmmlab"))


def _prepare(preprocess: Callable[[list[Image]], Any], samples: list[Sample]) -> Any:
    return preprocess([open_image(sample.input) for sample in samples])


def _match_reference(detections: Detections, reference: Detections) -> Matches:
    # A box with no area overlaps nothing, not even itself.
    detections, reference = (found[found.boxes[:, 2:].min(1) > 0] for found in (detections, reference))
    return match(detections, reference[reference.scores >= CONFIDENT].best().as_annotations())


def _agreement(matches: list[Matches], counts: np.ndarray) -> np.ndarray:
    """Where FP32 is confident of nothing, mAP is undefined, and a model agrees if it is confident of nothing too."""
    has_truth = counts @ np.array([len(image.objects) for image in matches]) > 0
    is_silent = counts @ np.array([(image.scores >= CONFIDENT).sum() for image in matches]) == 0
    return np.where(has_truth, mean_average_precision(matches, counts).mean(1), is_silent)


class Detection(DenseTask):
    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        model, self.detector = _load(cfg, checkpoint)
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
        found, with_labels, kl = prediction.detections, None, None
        if sample.label is not None:
            with_labels = match(Detections(found.boxes, found.scores, self.category_ids[found.classes]), sample.label)
        if prediction.query_logits is not None and reference.query_logits is not None:
            kl = kl_divergence(prediction.query_logits, reference.query_logits).mean().item()
        return Outcome(with_labels, _match_reference(found, reference.detections), kl)

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        scores = {}
        if labelled := [outcome.with_labels for outcome in outcomes if outcome.with_labels is not None]:
            by_threshold = 100 * mean_average_precision(labelled, counts)
            scores = {"map": by_threshold.mean(1), "map50": by_threshold[:, 0]}
        scores["agreement"] = 100 * _agreement([outcome.with_reference for outcome in outcomes], counts)
        if outcomes[0].kl is not None:
            scores["kl"] = mean([outcome.kl for outcome in outcomes], counts)
        return scores
