"""What each metric in a result means, and the difference between two results in one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantlib.evaluation.answer import Loss
from quantlib.evaluation.intervals import Difference, Scores, difference, pooled

Result = Mapping[str, Any]
# These compare with FP32, and so need no labels.
FIDELITY = ("agreement", "cosine", "kl", "output_error")
LOWER_IS_BETTER = ("perplexity", "kl", "output_error")
# metric: n times the most that one sample of n moves it, where each sample is either right or wrong
_FLIPS = {"top1": 100, "accuracy": 100, "f1": 100, "glue_score": 100, "matthews": 200}
_ONE_ANSWER_A_SAMPLE = ("classification", "text", "glue")


def judged(result: Result) -> str:
    """The metric that decides: the task's own, or without labels the nearest thing to it."""
    return next(iter(result["scores"]))


def headline(result: Result) -> str:
    """The metric to lead with. On the embedded sample's few inputs, KL is steady where agreement moves in steps."""
    return "kl" if result["data"] == "sample" and "kl" in result["scores"] else judged(result)


def values_of(result: Result, metric: str) -> np.ndarray:
    """On the plain set, then on each resample."""
    return np.array([result["scores"][metric]["value"], *result["resampled"][metric]])


def flip_of(metric: str, task: str) -> float:
    if metric == "agreement":
        return 100 * task.startswith(_ONE_ANSWER_A_SAMPLE)
    return next((flip for name, flip in _FLIPS.items() if metric.startswith(name)), 0)


def gap(own: np.ndarray, other: np.ndarray, results: Sequence[Result], metric: str | None = None) -> Difference:
    """`own` minus `other`, each of which is a score, or a mean of scores, on the data sets of `results`."""
    flips = [flip_of(metric or headline(result), result["task"]) for result in results]
    samples = len(results) * min(result["n_eval"] for result in results)
    return difference(own, other, samples, max(flips))


def loss_of(change: Difference, metric: str) -> Loss:
    return Loss.of(change, greater_is_better=metric not in LOWER_IS_BETTER)


def against_float(result: Result, scores: Scores, reference: Scores) -> dict[str, Any]:
    """A result's `scores` and `resampled` entries."""
    summary = {}
    for metric, values in scores.items():
        if not np.isfinite(values).all():
            raise ValueError(f"The {metric} is not a number: the model's output holds NaN or Inf. Try dtype=float32.")
        change = gap(values, reference[metric], [result], metric)
        if metric in FIDELITY:  # in which nothing beats FP32 itself
            ends = np.clip(change[2:4], *((0, None) if metric in LOWER_IS_BETTER else (-100, 0)))
            change = change._replace(delta_low=float(ends[0]), delta_high=float(ends[1]))
        summary[metric] = change._asdict()
    resampled = {metric: [float(f"{value:.6g}") for value in values[1:]] for metric, values in scores.items()}
    return {"scores": summary, "resampled": resampled}


def over_seeds(results: Sequence[Result], reference: Result) -> dict[str, Any]:
    """One recipe's results from several calibrations, as one. `reference` is FP32's."""
    if (first := dict(results[0]))["format"] == "fp32":
        return first
    scores = {metric: pooled([values_of(result, metric) for result in results]) for metric in first["scores"]}
    exact = {metric: values_of(reference, metric) for metric in scores}
    note = (
        f"Scores are means over {len(results)} calibrations, whose spread is in the intervals. Plans are the first's."
    )
    parts = {"seeds": len(results), "seed_ids": " ".join(result["id"] for result in results)}
    return first | against_float(first, scores, exact) | parts | {"notes": [*first["notes"], note]}
