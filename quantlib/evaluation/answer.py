"""The rule that turns a comparison into a decision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..recipes import Recipe
from .intervals import Difference, samples_needed

_SAME_SIZE = 1.05  # scales and zero points alone should not decide
_MOST_SAMPLES = 10**6


@dataclass(frozen=True)
class Loss:
    """How much worse a score has become, with its 95% interval."""

    value: float
    least: float
    most: float
    standard_error: float

    @classmethod
    def of(cls, change: Difference, greater_is_better: bool = True) -> "Loss":
        if greater_is_better:
            return cls(0.0 - change.delta, 0.0 - change.delta_high, 0.0 - change.delta_low, change.standard_error)
        return cls(change.delta, change.delta_low, change.delta_high, change.standard_error)

    @property
    def half_width(self) -> float:
        """The interval's longer side. The other may be cut short at 0, as where nothing can beat FP32."""
        return max(self.most - self.value, self.value - self.least)

    def __str__(self) -> str:
        return f"{self.value:.3g} (95% interval {self.least:.3g} to {self.most:.3g})"


@dataclass(frozen=True, kw_only=True)
class Contender:
    label: str
    megabytes: float
    loss: Loss
    distance: float  # from FP32's output, which decides among those of one size
    is_per_tensor: bool


@dataclass(frozen=True)
class Answer:
    choice: str | None  # the label of the format to use, if the samples show one
    text: str


def is_per_tensor(recipe: Recipe) -> bool:
    has_blocks = any(format.block for format in recipe.weight_formats)
    return not (has_blocks or recipe.per_channel or recipe.group_size)


def answer(contenders: Sequence[Contender], metric: str, tolerance: float, samples: int) -> Answer:
    """The smallest contender whose whole interval is within `tolerance`."""
    limit = f"{tolerance:.3g} of FP32's {metric}"
    choice = _smallest(safe := [own for own in contenders if own.loss.most <= tolerance])
    undecided = [own for own in contenders if own.loss.least <= tolerance < own.loss.most]
    hopeful = _smallest([own for own in undecided if not choice or own.megabytes * _SAME_SIZE < choice.megabytes])
    sentences = []
    if choice:
        rival = min(safe, key=lambda own: own.megabytes)
        size, verdict = f"At {choice.megabytes:.4g} MB", f"stays within {limit}: its loss is {choice.loss}."
        sentences.append(f"Use {choice.label}.")
        if rival.megabytes < choice.megabytes:
            sentences.append(f"{size} it is about as small as {rival.label}, and nearer to FP32's output.")
            sentences.append(f"It {verdict}")
        else:
            sentences.append(f"{size} it is the smallest that {verdict}")
    if hopeful:
        question = f"whether {hopeful.label} ({hopeful.megabytes:.4g} MB) stays within {limit}"
        enough = _enough(hopeful.loss, tolerance, samples)
        sentences.append(f"{samples:,} samples cannot tell {question}: its loss is {hopeful.loss}. {enough}")
    if not sentences:
        best = min(contenders, key=lambda own: (math.isnan(own.loss.value), own.loss.value))
        sentences.append(f"No format stays within {limit}. The closest, {best.label}, has a loss of {best.loss}.")
    if coarse := [own.label for own in contenders if own.is_per_tensor and _does_badly(own.loss, tolerance)]:
        sentences.append(
            f"One scale per tensor may be too coarse for {', '.join(coarse)}: try per_channel, with per_token for a "
            "transformer; the auto recipe; or exclude the layers that hurt most."
        )
    return Answer(choice.label if choice else None, " ".join(sentences))


def _does_badly(loss: Loss, tolerance: float) -> bool:
    return loss.value > tolerance and loss.least > 0


def _smallest(contenders: Sequence[Contender]) -> Contender | None:
    least = min((own.megabytes for own in contenders), default=0)
    alike = [own for own in contenders if own.megabytes <= least * _SAME_SIZE]
    return min(alike, key=lambda own: own.distance, default=None)


def _enough(loss: Loss, tolerance: float, samples: int) -> str:
    margin = abs(tolerance - loss.value)
    needed = samples_needed(samples, loss.half_width, loss.standard_error, margin) if margin else math.inf
    return f"About {needed:,} would." if needed <= _MOST_SAMPLES else "It is too near the limit for any number to."


def check_tolerance(name: str, value: object) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 <= value < math.inf):  # type: ignore[operator]
        raise ValueError(f"{name} must be a number from 0 up, in the score's own units, not {value!r}.")


def labelled(recipes: Sequence[Recipe]) -> Mapping[str, Recipe]:
    """The quantizing ones, by their labels."""
    found: dict[str, Recipe] = {}
    for recipe in (own for own in recipes if not own.is_float):
        if found.setdefault(recipe.label, recipe) != recipe:
            raise ValueError(f"Two different recipes are called {recipe.label}. Give one another name.")
    return found
