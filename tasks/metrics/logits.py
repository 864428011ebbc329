"""Outcomes and metrics for models that give one vector of logits per sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .bootstrap import Scores, column, mean


def kl_divergence(logits: Tensor, reference: Tensor, axis: int = -1) -> Tensor:
    """KL(reference || logits) in nats, over the classes on `axis`."""
    log_p, log_q = reference.float().log_softmax(axis), logits.float().log_softmax(axis)
    return (log_p.exp() * (log_p - log_q)).sum(axis).clamp(min=0)


def compare(logits: Tensor, reference: Tensor) -> list[dict[str, Any]]:
    """Each sample's outcome. Its `prediction` is a class, or a regression's value."""
    logits, reference = logits.float(), reference.float()
    columns = {
        "prediction": logits[:, 0] if logits.shape[1] == 1 else logits.argmax(1),
        "agrees": logits.argmax(1) == reference.argmax(1),
        "kl": kl_divergence(logits, reference),
        "error_energy": (logits - reference).square().sum(1),
        "energy": reference.square().sum(1),
    }
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def fidelity(outcomes: Sequence[dict[str, Any]], counts: np.ndarray, is_regression: bool = False) -> Scores:
    """How close the outputs stay to FP32's. A regression has no classes to agree on."""
    means = {key: mean(column(outcomes, key), counts) for key in ("agrees", "kl", "error_energy", "energy")}
    error = 100 * np.sqrt(means["error_energy"] / np.maximum(means["energy"], 1e-300))
    if is_regression:
        return {"output_error": error}
    return {"agreement": 100 * means["agrees"], "kl": means["kl"], "output_error": error}
