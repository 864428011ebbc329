"""Classification or regression on one text or a pair, with GLUE's metrics."""

from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from omegaconf import DictConfig
from torch import Tensor, nn

from .data import glue
from .data.splits import Sample, Splits
from .metrics import logits
from .metrics.bootstrap import Scores
from .metrics.predictions import METRICS
from .models import hf, labels
from .models.checkpoints import Checkpoint
from .task import Task


def tokenize(tokenizer: Any, length: int, samples: list[Sample]) -> dict[str, Tensor]:
    columns = map(list, zip(*(sample.input for sample in samples), strict=True))
    return dict(tokenizer(*columns, truncation=True, max_length=length, padding=True, return_tensors="pt"))


class TextTask(Task):
    batch_sizes = (16, 128)
    decodes_images = False

    def load(self, kind: Any, checkpoint: Checkpoint) -> None:
        model, self.tokenizer = hf.build(kind, checkpoint, dtype=self.dtype), hf.tokenizer(checkpoint)
        if self.tokenizer.pad_token is None or getattr(model.config, "pad_token_id", None) is None:
            # A decoder finds its last token by this id.
            self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
            model.config.pad_token_id = self.tokenizer.pad_token_id
        self.tokenizer.padding_side = "right"
        self.use(model)
        self.protocol = {"length": min(self.cfg.glue.length, self.tokenizer.model_max_length)}
        self.prepare = partial(tokenize, self.tokenizer, self.protocol["length"])

    def order(self, samples: list[Sample]) -> list[int]:
        """By length, which leaves little padding."""
        columns = map(list, zip(*(sample.input for sample in samples), strict=True))
        tokens = self.tokenizer(*columns, truncation=True, max_length=self.protocol["length"]).input_ids
        return sorted(range(len(samples)), key=lambda index: len(tokens[index]))


class TextClassification(TextTask):
    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        self.load(transformers.AutoModelForSequenceClassification, checkpoint)
        names = hf.class_names(self.model)
        self.is_regression = len(names) == 1
        self.glue_task = glue.TASKS.get(splits.name.removeprefix("glue/")) if splits.name.startswith("glue/") else None
        if splits.is_labelled:
            published_order = (cfg.model.get("output_orders") or {}).get(checkpoint.name)
            self.targets = targets = self._targets(labels.output_names(names, cfg.model.labels or published_order))
            self.labels = np.array([targets[sample.label] if targets else sample.label for sample in splits.evaluation])

    def _targets(self, names: list[str]) -> list[float] | list[int]:
        """What the model should give for each of the data's classes."""
        classes = self.splits.class_names
        if self.is_regression and not (self.glue_task and classes):
            try:
                return [float(name) for name in classes]
            except ValueError:
                raise labels.mismatch(classes, names) from None
        if self.glue_task and len(classes) != len(names):
            raise ValueError(f"{self.splits.name} needs {len(classes) or 1} outputs, but the model has {len(names)}.")
        if (found := labels.by_name(classes, names)) is not None:
            return found
        # Binary GLUE checkpoints agree on an order; MNLI's do not.
        if self.glue_task and len(names) == 2 and labels.are_placeholders(names):
            return [0, 1]
        raise labels.mismatch(classes, names)

    def predict(self, model: nn.Module, batch: Any) -> Tensor:
        return model(**batch).logits

    def outcomes(self, samples: list[Sample], batch: Any, output: Tensor, reference: Tensor) -> list[logits.Outcome]:
        return logits.compare(output, reference)

    def score(self, outcomes: list[logits.Outcome], counts: np.ndarray) -> Scores:
        scores: Scores = {}
        if self.splits.is_labelled:
            truth, predictions = self.labels, np.array([outcome.prediction for outcome in outcomes])
            metrics: tuple[str, ...] = ("pearson", "spearman") if self.is_regression else ("accuracy",)
            if self.glue_task and not self.is_regression:
                # F1 is about GLUE's positive class, wherever the model has it.
                truth = np.array([sample.label for sample in self.splits.evaluation])
                predictions, metrics = np.argsort(self.targets)[predictions], self.glue_task.metrics
            parts = np.array([sample.part for sample in self.splits.evaluation])
            for part in np.unique(parts):
                for metric in metrics:
                    value = METRICS[metric](truth, predictions, counts * (parts == part))
                    scores[f"{metric}_{part}" if part else metric] = 100 * value
            if self.glue_task and len(scores) > 1:
                scores = {"glue_score": np.mean(list(scores.values()), 0), **scores}
        return scores | logits.fidelity(outcomes, counts, self.is_regression)
