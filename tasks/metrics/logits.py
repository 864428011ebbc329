"""Outcomes and metrics for models that give one vector of logits per sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .bootstrap import Scores, mean


class Outcome(NamedTuple):
    prediction: float  # a class, or a regression's value
    agrees: bool
    kl: float
    error_energy: float
    energy: float


def kl_divergence(logits: Tensor, reference: Tensor, axis: int = -1) -> Tensor:
    """KL(reference || logits) in nats, over the classes on `axis`."""
    log_p, log_q = reference.float().log_softmax(axis), logits.float().log_softmax(axis)
    return (log_p.exp() * (log_p - log_q)).sum(axis).clamp(min=0)


def compare(logits: Tensor, reference: Tensor) -> list[Outcome]:
    logits, reference = logits.float(), reference.float()
    predictions = logits[:, 0] if logits.shape[1] == 1 else logits.argmax(1)
    columns = (
        predictions,
        logits.argmax(1) == reference.argmax(1),
        kl_divergence(logits, reference),
        (logits - reference).square().sum(1),
        reference.square().sum(1),
    )
    return [Outcome(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def fidelity(outcomes: Sequence[Outcome], counts: np.ndarray, is_regression: bool = False) -> Scores:
    """How close the outputs stay to FP32's. A regression has no classes to agree on."""
    _, agrees, kl, error_energy, energy = np.array(outcomes, np.float64).T
    error = {"output_error": 100 * np.sqrt(mean(error_energy, counts) / np.maximum(mean(energy, counts), 1e-300))}
    return error if is_regression else {"agreement": 100 * mean(agrees, counts), "kl": mean(kl, counts), **error}
