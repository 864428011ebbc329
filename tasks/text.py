"""Classification or regression on one text or a pair, with GLUE's metrics."""

from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from omegaconf import DictConfig
from torch import Tensor, nn

from quantlib.evaluation.intervals import Scores
from quantlib.evaluation.outputs import fidelity

from .data import glue
from .data.splits import Chat, Sample, Splits
from .metrics import logits
from .metrics.predictions import METRICS
from .models import hf, labels
from .models.checkpoints import Checkpoint
from .task import Outcome, Task, column

# A batch of texts that are longer than this has fewer of them, so that it takes no more memory.
_USUAL_TOKENS = 512


def _columns(samples: list[Sample]) -> list[list[str]]:
    """The texts, or the first and the second texts of pairs."""
    return [list(texts) for texts in zip(*(sample.input for sample in samples), strict=True)]


def tokenize(tokenizer: Any, length: int | None, samples: list[Sample]) -> dict[str, Tensor]:
    options = {"truncation": length is not None, "max_length": length, "padding": True, "return_tensors": "pt"}
    # A chat template has written its own special tokens.
    return dict(tokenizer(*_columns(samples), add_special_tokens=not isinstance(samples[0].input[0], Chat), **options))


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
        self.splits = hf.with_chats_rendered(self.splits, self.tokenizer)
        self.use(model)
        self.length = self._kept_length()
        self.prepare = partial(tokenize, self.tokenizer, self.length)
        self._note_cut_texts()

    def _kept_length(self) -> int | None:
        wanted = self.cfg.glue.length
        if wanted is None and self.splits.name.startswith("glue/"):
            wanted = glue.LENGTH
        limits = wanted, hf.longest_text(self.model, self.tokenizer)
        return min(filter(None, limits), default=None)

    def _note_cut_texts(self) -> None:
        samples = self.splits.evaluation
        cut = sum(count > self.length for count in self._token_counts(samples)) if self.length else 0
        self.protocol |= {"length": self.length, "texts_cut": cut}
        if cut:
            self.notes.append(f"{cut:,} of {len(samples):,} texts were cut at {self.length:,} tokens.")

    def _token_counts(self, samples: list[Sample]) -> list[int]:
        return [len(tokens) for tokens in self.tokenizer(*_columns(samples), verbose=False).input_ids]

    def groups(self, samples: list[Sample]) -> list[list[int]]:
        """By length, which leaves little padding."""
        lengths = np.minimum(self._token_counts(samples), self.length or np.inf)
        groups: list[list[int]] = []
        for index in np.argsort(lengths, kind="stable").tolist():
            room = self.batch_size * _USUAL_TOKENS // max(lengths[index], _USUAL_TOKENS)
            if not groups or len(groups[-1]) >= room:
                groups.append([])
            groups[-1].append(index)
        return groups


class TextClassification(TextTask):
    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        self.load(transformers.AutoModelForSequenceClassification, checkpoint)
        names = hf.class_names(self.model)
        self.is_regression = len(names) == 1
        self.glue_task = glue.TASKS[splits.name.removeprefix("glue/")] if splits.name.startswith("glue/") else None
        if not splits.is_labelled:
            return
        if self.glue_task and len(names) != (needed := len(splits.class_names) or 1):
            raise ValueError(f"{splits.name} needs {needed} outputs, but the model has {len(names)}.")
        self.labels = np.array([sample.label for sample in splits.evaluation])
        if self.is_regression:
            self.labels = self._regression_targets(names)
        else:
            published_order = (cfg.model.get("output_orders") or {}).get(checkpoint.name)
            self.label_map = self._match_classes(labels.output_names(names, cfg.model.labels or published_order))
            self.output_of_class = np.array([self.label_map.outputs[name] for name in splits.class_names])

    def _regression_targets(self, names: list[str]) -> np.ndarray:
        """A user's file gives its numbers as the names of classes."""
        if self.glue_task:
            return self.labels
        try:
            return np.array([float(name) for name in self.splits.class_names])[self.labels]
        except ValueError:
            raise labels.mismatch(self.splits.class_names, names) from None

    def _match_classes(self, names: list[str]) -> labels.LabelMap:
        classes = self.splits.class_names
        # Binary GLUE checkpoints agree on an order; MNLI's do not.
        if self.glue_task and len(names) == 2 and labels.are_placeholders(names):
            return labels.LabelMap({name: output for output, name in enumerate(classes)}, "in GLUE's order")
        return labels.match_labels(classes, names, self.cfg.model.labels)

    def predict(self, model: nn.Module, batch: Any) -> Tensor:
        return model(**batch).logits

    def outcomes(self, samples: list[Sample], batch: Any, output: Tensor, reference: Tensor) -> list[Outcome]:
        return logits.compare(output, reference)

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        scores = self._against_labels(column(outcomes, "prediction"), counts) if self.splits.is_labelled else {}
        return scores | fidelity(outcomes, counts)

    def _against_labels(self, predictions: np.ndarray, counts: np.ndarray) -> Scores:
        truth = self.labels
        metrics: tuple[str, ...]
        if self.is_regression:
            metrics = ("pearson", "spearman")
        elif self.glue_task:
            # F1 is about GLUE's positive class, wherever the model has it.
            predictions, metrics = np.argsort(self.output_of_class)[predictions], self.glue_task.metrics
        else:
            truth, metrics = self.output_of_class[truth], ("accuracy",)
        scores: Scores = {}
        parts = np.array([sample.part for sample in self.splits.evaluation])
        for part in np.unique(parts):
            for metric in metrics:
                name = f"{metric}_{part}" if part else metric
                scores[name] = 100 * METRICS[metric](truth, predictions, counts * (parts == part))
        if self.glue_task and len(scores) > 1:
            return {"glue_score": np.mean(list(scores.values()), 0), **scores}
        return scores
