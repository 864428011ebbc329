"""What every reader returns: samples to calibrate on and samples to evaluate on."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from .. import digests


class Chat(str):
    """Conversations: as JSON when they are read, and then as the model's template writes them."""


@dataclass(frozen=True)
class Sample:
    """Plain data only, since results are identified by it. A Path stands for its file's content."""

    input: Any  # an image's path, or a tuple of texts
    label: Any = None
    part: str = ""  # the piece of the split that is scored apart, such as MNLI's "mismatched"
    view: int = 0  # which crop of an image; 0 is the whole of it


@dataclass(frozen=True)
class Splits:
    name: str
    calibration: list[Sample]
    evaluation: list[Sample]
    class_names: tuple[str, ...] = ()
    training_classes: tuple[str, ...] = ()  # the class folders of the training images, which may be more
    notes: tuple[str, ...] = ()  # what the user should know about how the data was read

    @property
    def is_labelled(self) -> bool:
        return self.evaluation[0].label is not None

    def without_labels(self) -> "Splits":
        return replace(self, evaluation=[replace(sample, label=None) for sample in self.evaluation], class_names=())

    def halves(self, is_running_text: bool) -> tuple["Splits", "Splits"]:
        """Each with half of the evaluation samples: one to search on, and one for the final score."""
        if len(samples := self.evaluation) < 2 and not is_running_text:
            raise ValueError("max_drop holds out half of the evaluation samples, so it needs at least two.")
        if is_running_text:
            parts = [[replace(samples[0], input=text)] for text in _halved(samples[0].input)]
        else:
            shuffled = draw(samples, None, 0)
            parts = [shuffled[::2], shuffled[1::2]]
        notes = (
            *self.notes,
            "max_drop was measured on one half of the evaluation data, and these scores on the other.",
        )
        return replace(self, evaluation=parts[0]), replace(self, evaluation=parts[1], notes=notes)

    @cached_property
    def digest(self) -> str:
        classes = self.class_names, self.training_classes
        return digests.of_data(classes, digest_of(self.calibration), digest_of(self.evaluation))


def _halved(text: str) -> tuple[str, str]:
    if not isinstance(text, Chat):
        return text[: len(text) // 2], text[len(text) // 2 :]
    conversations = json.loads(text)
    return Chat(json.dumps(conversations[::2])), Chat(json.dumps(conversations[1::2]))


def digest_of(samples: list[Sample]) -> str:
    values = [value for sample in samples for value in (sample.input, sample.label, sample.part, sample.view)]
    files = [value for value in values if isinstance(value, Path)]
    others = ["file" if isinstance(value, Path) else value for value in values]
    return digests.of_data(digests.of_files(files), others)


def draw[T](items: Sequence[T], count: int | None, seed: int) -> list[T]:
    """A seeded random subset, or all there is. A smaller count gives a prefix of a larger one."""
    order = list(range(len(items)))
    random.Random(seed).shuffle(order)
    return [items[index] for index in order[:count]]


def draw_calibration[T](items: Sequence[T], cfg: DictConfig) -> list[T]:
    return draw(items, cfg.calibration.samples, cfg.seed)


def draw_evaluation[T](items: Sequence[T], cfg: DictConfig) -> list[T]:
    """Random, because files are often sorted by class; and the same for every seed, so that runs compare."""
    return list(items) if cfg.eval.limit is None else draw(items, cfg.eval.limit, 0)
