"""Language models, compared token by token."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
import transformers
from omegaconf import DictConfig
from torch import Tensor, nn

from quantlib.evaluation.intervals import Scores
from quantlib.evaluation.outputs import distances, fidelity, parts_of

from .data.splits import Sample, Splits, draw
from .data.wikitext import with_blank_lines
from .models import hf, streaming
from .models.checkpoints import Checkpoint
from .settings import exports, has_budget
from .task import Outcome, Task, column
from .text import TextTask

_SAMPLE_WINDOW = 64
_MASK_EVERY = 5
_USUAL_POSITIONS = 2048
_LARGE_BYTES = 1 << 30
_TOKENS_AT_ONCE = 16  # keeps the vocabulary-sized temporaries in cache


def _distance(logits: Tensor, reference: Tensor) -> Outcome:
    """Of one sample's tokens."""
    return distances(parts_of(logits, 1), parts_of(reference, 1), 1)[0]


def _loss(logits: Tensor, targets: Tensor) -> float:
    """The summed negative log-likelihood."""
    step = _TOKENS_AT_ONCE if logits.is_cpu else 1024
    pieces = zip(logits.split(step), targets.split(step), strict=True)
    sums = [nn.functional.cross_entropy(own.float(), target, reduction="sum") for own, target in pieces]
    return sum(torch.stack(sums).tolist())


def _tokenize(tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    """The special tokens with which the tokenizer opens a text, such as BOS, and the text's own tokens."""
    encoded = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    tokens = list(zip(encoded.input_ids, encoded.special_tokens_mask, strict=True))
    opening = [token for token, _ in takewhile(lambda pair: pair[1], tokens)]
    own = [token for token, is_special in tokens if not is_special]
    # A chat template writes the opening itself.
    return opening, own[len(opening) :] if own[: len(opening)] == opening else own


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
        empty = streaming.skeleton(checkpoint, self.dtype)
        tokenizer = self.tokenizer = hf.tokenizer(checkpoint)
        window = min(cfg.lm.window, _SAMPLE_WINDOW) if splits.name == "sample" else cfg.lm.window
        self.longest: int = getattr(empty.config, "max_position_embeddings", max(window, _USUAL_POSITIONS))
        if window > self.longest:
            raise ValueError(f"lm.window={window} is longer than the {self.longest} positions that this model has.")
        splits = hf.with_chats_rendered(splits, tokenizer)
        texts = [splits.calibration[0].input, splits.evaluation[0].input]
        texts = [*map(with_blank_lines, texts)] if cfg.lm.blank_lines else texts
        (_, calibration_tokens), (opening, tokens) = (_tokenize(tokenizer, text) for text in texts)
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
        if self._goes_by_block(checkpoint, empty):
            self.stages = streaming.stages_of(checkpoint, empty, device)
            self.model = self.stages.model
        else:
            self.use(hf.build(transformers.AutoModelForCausalLM, checkpoint, dtype=self.dtype))

    def _goes_by_block(self, checkpoint: Checkpoint, empty: nn.Module) -> bool:
        wish, needs_whole = self.cfg.lm.by_block, {*exports(self.cfg)} - {"compressed_tensors"}
        is_plain = not (needs_whole or has_budget(self.cfg) or self.cfg.backend)
        is_possible = is_plain and streaming.can_stream(checkpoint, empty)
        if wish and not is_possible:
            raise ValueError(
                "lm.by_block needs a safetensors checkpoint with one list of blocks, no budget, and no export but "
                "compressed_tensors."
            )
        is_on_gpu = self.device.type == "cuda"
        room = torch.cuda.get_device_properties(self.device).total_memory / 6 if is_on_gpu else _LARGE_BYTES
        is_large = sum(parameter.nbytes for parameter in empty.parameters()) > room
        return is_possible and is_large if wish is None else wish

    def predict(self, model: nn.Module, batch: Tensor) -> Tensor:
        return model(input_ids=batch, use_cache=False).logits

    def outcomes(self, samples: list[Sample], batch: Tensor, output: Tensor, reference: Tensor) -> list[Outcome]:
        guesses = slice(self.first_target - 1, -1)
        rows = zip(output[:, guesses], reference[:, guesses], batch[:, self.first_target :], strict=True)
        return [_distance(own, theirs) | {"loss": _loss(own, targets)} for own, theirs, targets in rows]

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        loss, tokens = (counts @ column(outcomes, key) for key in ("loss", "positions"))
        scores = {"perplexity": np.exp(loss / tokens)} if self.splits.is_labelled else {}
        return scores | fidelity(outcomes, counts)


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
        hidden = self._hidden(batch)
        own, theirs = (parts_of(logits, len(hidden), hidden) for logits in (output, reference))
        return distances(own, theirs, len(hidden))

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        return fidelity(outcomes, counts)
