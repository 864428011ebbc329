"""Outcomes of models that give one vector of logits per sample."""

from typing import Any

from torch import Tensor

from quantlib.evaluation.outputs import distances, parts_of


def compare(logits: Tensor, reference: Tensor) -> list[dict[str, Any]]:
    """Each sample's distance from FP32, and its `prediction`: a class, or a regression's value."""
    samples = len(logits)
    outcomes = distances(parts_of(logits, samples), parts_of(reference, samples), samples)
    predictions = logits[:, 0] if logits.shape[1] == 1 else logits.argmax(1)
    return [own | {"prediction": prediction} for own, prediction in zip(outcomes, predictions.tolist(), strict=True)]
