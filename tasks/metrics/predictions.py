"""GLUE's metrics, of labels and predictions, for each row of `counts`.

scikit-learn's take one resample at a time. A metric that is undefined is 0, as it is there.
"""

from collections.abc import Callable

import numpy as np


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
        x, y = transform(labels[drawn]), transform(predictions[drawn])
        x, y = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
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
