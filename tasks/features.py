"""Any other transformers model that takes text or images. There are no labels, so its outputs are held to FP32's."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from quantlib.calibration.batches import Feed, size_of
from quantlib.evaluation.intervals import Scores
from quantlib.evaluation.outputs import distances, fidelity, output_mask, parts_of

from .data.images import open_image
from .data.splits import Sample, Splits
from .errors import first_line
from .models import hf
from .models.checkpoints import Checkpoint
from .task import Outcome, Task
from .text import TextTask

_GENERATED_TOKENS = 24


class _Features(Task):
    tower: str  # the method that embeds this kind of input, in a model that has one for text and one for images

    @torch.no_grad()
    def check_inputs(self) -> None:
        try:
            batch = next(self.batches(self.splits.evaluation, [[0]]))
            parts_of(self.predict(self.model, batch), 1)
        except (TypeError, ValueError, AttributeError) as error:
            kind = type(self.model).__name__
            raise ValueError(f"A {kind} does not run on this data alone ({first_line(error)}). Use Python.") from error

    def batches(self, samples: list[Sample], groups: list[list[int]]) -> Iterator[Any]:
        takes_segments = "token_type_ids" in inspect.signature(self.model.forward).parameters
        for batch in super().batches(samples, groups):
            if not takes_segments:
                batch.pop("token_type_ids", None)
            yield batch | self._decoder_inputs(batch)

    @torch.no_grad()
    def _decoder_inputs(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """A decoder follows the float model's own greedy output, so that each position compares like with like."""
        model: Any = self.model
        if not model.config.is_encoder_decoder:
            return {}
        if not model.can_generate():
            has_own_input = type(model).__name__.endswith("QuestionAnswering") or "input_ids" not in batch
            tokens = {
                "decoder_input_ids": batch.get("input_ids"),
                "decoder_attention_mask": batch.get("attention_mask"),
            }
            return {} if has_own_input else tokens  # type: ignore[return-value]
        self.protocol["decoder_input"] = f"FP32's greedy output, up to {_GENERATED_TOKENS} tokens"
        options = {"max_new_tokens": _GENERATED_TOKENS, "min_length": 0, "num_beams": 1, "do_sample": False}
        generated = model.generate(**batch, **options)
        ends = torch.tensor(model.generation_config.eos_token_id or -1, device=self.device)
        has_ended = torch.isin(generated[:, :-1], ends)
        has_ended[:, 0] = False  # BART starts with its end token
        return {"decoder_input_ids": generated[:, :-1], "decoder_attention_mask": (has_ended.cumsum(1) == 0).long()}

    def predict(self, model: nn.Module, batch: dict[str, Tensor]) -> Any:
        if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
            embedded = getattr(model, self.tower)(**batch)
            return {"last_hidden_state": getattr(embedded, "pooler_output", embedded)}
        if type(model).__name__.endswith("MultipleChoice"):
            return model(**{name: x[:, None] for name, x in batch.items()})
        return model(**batch)

    def outcomes(self, samples: list[Sample], batch: Any, output: Any, reference: Any) -> list[Outcome]:
        count, mask = size_of(batch), output_mask(Feed(), batch)
        return distances(parts_of(output, count, mask), parts_of(reference, count, mask), count)

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        return fidelity(outcomes, counts)


class TextFeatures(_Features, TextTask):
    tower = "get_text_features"

    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        self.load(None, checkpoint)
        self.check_inputs()


def _pixels(processor: Any, samples: list[Sample]) -> dict[str, Tensor]:
    images = [open_image(sample.input, upright=True, view=sample.view) for sample in samples]
    return {name: x for name, x in processor(images, return_tensors="pt").items() if isinstance(x, Tensor)}


class ImageFeatures(_Features):
    tower = "get_image_features"

    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        super().__init__(cfg, checkpoint, splits, device)
        self.use(hf.build(None, checkpoint))
        self.prepare = partial(_pixels, processor := hf.image_processor(checkpoint))
        self.protocol = {"processor": type(processor).__name__}
        self.check_inputs()
