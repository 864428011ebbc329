"""How each library's detection models are fed and called."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from omegaconf import DictConfig
from PIL.Image import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quantlib.errors import unknown

from ..data.boxes import Detections
from . import openmmlab
from .checkpoints import Checkpoint


@dataclass(frozen=True)
class Prediction:
    detections: Detections
    query_logits: Tensor | None = None  # where each of a fixed set of queries has a distribution over classes


def _detections(corners: Tensor, scores: Tensor, classes: Tensor) -> Detections:
    boxes = corners.float().cpu().numpy().astype(np.float64)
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


def load(cfg: DictConfig, checkpoint: Checkpoint) -> tuple[nn.Module, _Transformers | _OpenMMLab]:
    if cfg.model.library == "transformers":
        import transformers

        from . import hf

        model = hf.build(transformers.AutoModelForObjectDetection, checkpoint)
        return model, _Transformers(hf.image_processor(checkpoint), model.config)
    if cfg.model.library == "openmmlab":
        if cfg.dtype != "float32":
            raise ValueError(
                f"mmdet would compute box coordinates in {cfg.dtype}, which ruins them. Use dtype=float32."
            )
        model, pipeline = openmmlab.build("mmdet", cfg, checkpoint)
        return model, _OpenMMLab(pipeline)
    raise unknown("library for detection", cfg.model.library, ("transformers", "openmmlab"))
