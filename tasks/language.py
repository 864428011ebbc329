"""Language models, compared token by token."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
import transformers
from omegaconf import DictConfig
from torch import Tensor, nn

from .data.splits import Sample, Splits, draw
from .metrics.bootstrap import Scores, column
from .metrics.logits import kl_divergence
from .models import hf
from .models.checkpoints import Checkpoint
from .task import Outcome, Task
from .text import TextTask

_SAMPLE_WINDOW = 64
_MASK_EVERY = 5
_SUMS = ("loss", "agreeing", "kl")
_TOKENS_AT_ONCE = 16  # keeps the vocabulary-sized temporaries in cache


def _totals(logits: Tensor, reference: Tensor, targets: Tensor) -> Outcome:
    """One sample's tokens, and its sums of negative log-likelihood, agreement and KL."""
    step = _TOKENS_AT_ONCE if logits.is_cpu else 1024
    sums = []
    for own, theirs, target in zip(logits.split(step), reference.split(step), targets.split(step), strict=True):
        loss = nn.functional.cross_entropy(own.float(), target, reduction="sum")
        agreeing = (own.max(1).indices == theirs.max(1).indices).sum()
        sums.append(torch.stack([loss, agreeing.float(), kl_divergence(own, theirs).sum()]))
    # NumPy adds them up, since not every device has float64.
    totals = torch.stack(sums).cpu().numpy().sum(0, np.float64).tolist()
    return {"tokens": len(targets), **dict(zip(_SUMS, totals, strict=True))}


def _per_token(outcomes: list[Outcome], counts: np.ndarray) -> Scores:
    tokens = np.maximum(counts @ column(outcomes, "tokens"), 1)
    loss, agreeing, kl = (counts @ column(outcomes, key) / tokens for key in _SUMS)
    return {"perplexity": np.exp(loss), "agreement": 100 * agreeing, "kl": kl}


def _tokenize(tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    """The special tokens with which the tokenizer opens a text, such as BOS, and the text's own tokens."""
    encoded = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    tokens = list(zip(encoded.input_ids, encoded.special_tokens_mask, strict=True))
    opening = [token for token, _ in takewhile(lambda pair: pair[1], tokens)]
    return opening, [token for token, is_special in tokens if not is_special]


def _windows(opening: list[int], tokens: list[int], window: int, label: object) -> list[Sample]:
    """A last short window is dropped, unless it is the only one."""
    step = min(window - len(opening), len(tokens))
    return [Sample(opening + tokens[end - step : end], label) for end in range(step, len(tokens) + 1, step)]


def _stack(samples: list[Sample]) -> Tensor:
    return torch.tensor([sample.input for sample in samples])


class Perplexity(Task):
    """The text is tokenized whole and cut into windows that do not overlap. A sample is a window.

    Each window opens as the tokenizer opens a text, since a model that was trained with a BOS token relies on it.
    """

    batch_sizes = (1, 4)
    decodes_images = False

    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        model = hf.build(transformers.AutoModelForCausalLM, checkpoint, dtype=self.dtype)
        tokenizer = hf.tokenizer(checkpoint)
        window = min(cfg.lm.window, _SAMPLE_WINDOW) if splits.name == "sample" else cfg.lm.window
        if window > (longest := getattr(model.config, "max_position_embeddings", window)):
            raise ValueError(f"lm.window={window} is longer than the {longest} positions that this model has.")
        _, calibration_tokens = _tokenize(tokenizer, splits.calibration[0].input)
        opening, tokens = _tokenize(tokenizer, splits.evaluation[0].input)
        if min(len(calibration_tokens), len(tokens)) < 2:
            raise ValueError(f"{splits.name} has too little text to calibrate and evaluate on.")
        calibration = _windows(opening, calibration_tokens, window, None)
        evaluation = _windows(opening, tokens, window, splits.evaluation[0].label)
        self.splits = replace(
            splits,
            calibration=draw(calibration, cfg.lm.samples or cfg.calibration.samples, cfg.seed),
            evaluation=evaluation[: cfg.lm.limit or cfg.eval.limit],
        )
        self.first_target = max(len(opening), 1)
        self.protocol = {"window": len(evaluation[0].input), "tokens_in_file": len(tokens)}
        if opening:
            self.protocol["each_window_opens_with"] = tokenizer.convert_ids_to_tokens(opening)
        self.prepare = _stack
        self.use(model)

    def predict(self, model: nn.Module, batch: Tensor) -> Tensor:
        return model(input_ids=batch, use_cache=False).logits

    def outcomes(self, samples: list[Sample], batch: Tensor, output: Tensor, reference: Tensor) -> list[Outcome]:
        guesses = slice(self.first_target - 1, -1)
        return [*map(_totals, output[:, guesses], reference[:, guesses], batch[:, self.first_target :])]

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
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

    def outcomes(self, samples: list[Sample], batch: Any, output: Tensor, reference: Tensor) -> list[Outcome]:
        rows = zip(output, reference, batch["input_ids"], self._hidden(batch), strict=True)
        return [_totals(own[hidden], theirs[hidden], tokens[hidden]) for own, theirs, tokens, hidden in rows]

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        scores = _per_token(outcomes, counts)
        return {metric: scores[metric] for metric in ("agreement", "kl")}
