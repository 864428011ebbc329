"""Outcomes and metrics for models that give one vector of logits per sample."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .task import Scores, kl_divergence, mean


class Outcome(NamedTuple):
    prediction: float  # a class, or a regression's value
    agrees: bool
    kl: float
    error_energy: float
    energy: float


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


# Each metric takes all the bootstrap's rows at once, which scikit-learn cannot. An undefined one is 0, as there.
def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom > 0)


def _confusion(labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """True negatives, false positives, false negatives and true positives."""
    return (counts @ np.eye(4)[(2 * labels + predictions).astype(int)]).T


def _accuracy(labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return _ratio(counts @ (labels == predictions).astype(np.float64), counts.sum(1))


def _f1(labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    _, fp, fn, tp = _confusion(labels, predictions, counts)
    return _ratio(2 * tp, 2 * tp + fp + fn)


def _matthews(labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    tn, fp, fn, tp = _confusion(labels, predictions, counts)
    return _ratio(tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)))


def _correlation(transform: Callable[[np.ndarray], np.ndarray]) -> Callable[..., np.ndarray]:
    def metric(labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray) -> np.ndarray:
        drawn = np.stack([np.repeat(np.arange(len(row)), row) for row in counts])
        x, y = (
            side - side.mean(1, keepdims=True) for side in (transform(labels[drawn]), transform(predictions[drawn]))
        )
        return _ratio((x * y).sum(1), np.linalg.norm(x, axis=1) * np.linalg.norm(y, axis=1))

    return metric


def _ranks(rows: np.ndarray) -> np.ndarray:
    from scipy import stats  # slow to import

    return stats.rankdata(rows, axis=1)


METRICS = {
    "accuracy": _accuracy,
    "f1": _f1,
    "matthews": _matthews,
    "pearson": _correlation(np.asarray),
    "spearman": _correlation(_ranks),
}
