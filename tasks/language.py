"""Language models, compared token by token."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from omegaconf import DictConfig
from torch import Tensor, nn

from .data.splits import Sample, Splits, draw
from .metrics.bootstrap import Scores
from .metrics.logits import kl_divergence
from .models import hf
from .models.checkpoints import Checkpoint
from .task import Task
from .text import TextTask

_SAMPLE_WINDOW = 64
_MASK_EVERY = 5
_TOKENS_AT_ONCE = 16  # keeps the vocabulary-sized temporaries in cache


def _totals(logits: Tensor, reference: Tensor, targets: Tensor) -> list[float]:
    """One sample's tokens, and its sums of negative log-likelihood, agreement and KL."""
    step, totals = _TOKENS_AT_ONCE if logits.is_cpu else 1024, logits.new_zeros(3, dtype=torch.float64)
    for own, theirs, target in zip(logits.split(step), reference.split(step), targets.split(step), strict=True):
        loss = nn.functional.cross_entropy(own.float(), target, reduction="sum")
        agreeing = (own.max(1).indices == theirs.max(1).indices).sum()
        totals += torch.stack([loss, agreeing.float(), kl_divergence(own, theirs).sum()])
    return [len(targets), *totals.tolist()]


def _per_token(outcomes: list[list[float]], counts: np.ndarray) -> Scores:
    tokens, loss, agreeing, kl = (counts @ np.array(outcomes)).T
    tokens = np.maximum(tokens, 1)
    return {"perplexity": np.exp(loss / tokens), "agreement": 100 * agreeing / tokens, "kl": kl / tokens}


def _stack(samples: list[Sample]) -> Tensor:
    return torch.tensor([sample.input for sample in samples])


class Perplexity(Task):
    """The text is tokenized whole and cut into windows that do not overlap. A sample is a window."""

    batch_sizes = (1, 4)
    decodes_images = False

    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        model, tokenizer = (
            hf.build(transformers.AutoModelForCausalLM, checkpoint, dtype=self.dtype),
            hf.tokenizer(checkpoint),
        )
        window = min(cfg.lm.window, _SAMPLE_WINDOW) if splits.name == "sample" else cfg.lm.window
        if window > (longest := getattr(model.config, "max_position_embeddings", window)):
            raise ValueError(f"lm.window={window} is longer than the {longest} positions that this model has.")
        calibration, evaluation = (
            tokenizer(split[0].input).input_ids for split in (splits.calibration, splits.evaluation)
        )
        if min(len(calibration), len(evaluation)) < 2:
            raise ValueError(f"{splits.name} has too little text to calibrate and evaluate on.")

        def windows(tokens: list[int], label: object) -> list[Sample]:
            length = min(window, len(tokens))
            return [Sample(tokens[end - length : end], label) for end in range(length, len(tokens) + 1, length)]

        self.splits = replace(
            splits,
            calibration=draw(windows(calibration, None), cfg.lm.samples or cfg.calibration.samples, cfg.seed),
            evaluation=windows(evaluation, splits.evaluation[0].label)[: cfg.lm.limit or cfg.eval.limit],
        )
        self.protocol = {"window": min(window, len(evaluation)), "tokens_in_file": len(evaluation)}
        self.prepare = _stack
        self.use(model)

    def predict(self, model: nn.Module, batch: Tensor) -> Tensor:
        return model(input_ids=batch, use_cache=False).logits

    def outcomes(self, samples: list[Sample], batch: Tensor, output: Tensor, reference: Tensor) -> list[list[float]]:
        return [*map(_totals, output[:, :-1], reference[:, :-1], batch[:, 1:])]

    def score(self, outcomes: list[list[float]], counts: np.ndarray) -> Scores:
        scores = _per_token(outcomes, counts)
        return scores if self.splits.is_labelled else {metric: scores[metric] for metric in ("agreement", "kl")}


class MaskedTokens(TextTask):
    """For an encoder with no trained classifier: hide every fifth token, and compare the guesses with FP32's."""

    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        self.load(transformers.AutoModelForMaskedLM, checkpoint)
        self.protocol["masked"] = f"every {_MASK_EVERY}th token"

    def _hidden(self, batch: Any) -> Tensor:
        positions = torch.arange(batch["input_ids"].shape[1], device=self.device)
        return (positions % _MASK_EVERY == 1) & (positions < batch["attention_mask"].sum(1, keepdim=True) - 1)

    def predict(self, model: nn.Module, batch: Any) -> Tensor:
        masked = batch["input_ids"].masked_fill(self._hidden(batch), self.tokenizer.mask_token_id)
        return model(**{**batch, "input_ids": masked}).logits

    def outcomes(self, samples: list[Sample], batch: Any, output: Tensor, reference: Tensor) -> list[list[float]]:
        rows = zip(output, reference, batch["input_ids"], self._hidden(batch), strict=True)
        return [_totals(own[hidden], theirs[hidden], tokens[hidden]) for own, theirs, tokens, hidden in rows]

    def score(self, outcomes: list[list[float]], counts: np.ndarray) -> Scores:
        scores = _per_token(outcomes, counts)
        return {metric: scores[metric] for metric in ("agreement", "kl")}
