"""Several recipes on one model, side by side."""

import html
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..calibration.batches import Feed, limited, size_of
from ..interception.copying import independent_copy
from ..interception.precision import without_tf32
from ..plan import Plan
from ..recipes import Recipe
from ..runtime import apply
from .answer import Contender, Loss, answer, is_per_tensor
from .intervals import Scores, bootstrap, difference, mean, pooled
from .outputs import distances, fidelity, output_mask, parts_of
from .sizes import float_bits, megabytes

Metric = Callable[[Any, Any], Any]
Outcomes = list[dict[str, float]]
_RESAMPLES = 2000
_FIDELITY = ("output_error", "kl", "agreement")
_FLOAT = "fp32"


class Comparison(pd.DataFrame):
    """A row per recipe. It prints with its `answer`, and has the `choice`, if any, and each recipe's plan."""

    _metadata: ClassVar[list[str]] = ["answer", "choice", "plans"]
    answer: str = ""
    choice: str | None
    plans: dict[str, Plan]

    @property
    def _constructor(self) -> Any:
        return pd.DataFrame  # the answer may not hold for a part of the table

    def __repr__(self) -> str:
        return f"{self.to_string(float_format='{:.4g}'.format)}\n\n{self.answer}"

    def _repr_html_(self) -> str:
        return f"{self.to_html(float_format='{:.4g}'.format)}<p>{html.escape(self.answer)}</p>"


@torch.no_grad()
@without_tf32()
def outcomes_of(models: list[nn.Module], batches: Iterable[Any], feed: Feed, metric: Metric | None) -> list[Outcomes]:
    """Each sample's outcome under each model, of which the first is the float one."""
    found: list[Outcomes] = [[] for _ in models]
    for batch in limited(batches, None):
        samples, mask, reference = size_of(batch), output_mask(feed, batch), None
        for model, outcomes in zip(models, found, strict=True):
            parts = parts_of(output := feed.run(model, batch), samples, mask)
            own = distances(parts, reference := reference or parts, samples)
            for outcome, score in zip(own, _scored(metric, output, batch) if metric else (), strict=False):
                outcome["score"] = score
            outcomes += own
    if not found[0]:
        raise ValueError("There is no evaluation data: the batches are empty.")
    return found


def _scored(metric: Metric, output: Any, batch: Any) -> list[float]:
    values = metric(output, batch)
    values = np.asarray(values.tolist() if isinstance(values, Tensor) else values, np.float64)
    if values.shape not in ((samples := size_of(batch),), (samples, 1)):
        raise ValueError(f"metric must give one value per sample, but gave the shape {values.shape} for {samples}.")
    return values.ravel().tolist()


def _scores(outcomes: Outcomes, counts: np.ndarray) -> Scores:
    scores = fidelity(outcomes, counts)
    if "score" in outcomes[0]:
        scores["score"] = mean([outcome["score"] for outcome in outcomes], counts)
    return scores


def _flip(own: Outcomes, reference: Outcomes) -> float:
    """By how much a sample's score can jump, if it takes a few values, as right and wrong are. Otherwise 0."""
    scores = np.array([[outcome["score"] for outcome in outcomes] for outcomes in (own, reference)])
    is_discrete = len(np.unique(scores)) <= 2 or (scores[0] == scores[1]).mean() >= 0.5
    return float(np.ptp(scores) or abs(scores.max()) or 1) if is_discrete else 0.0


def tabulate(
    model: nn.Module,
    recipes: Mapping[str, Recipe],
    plans: Mapping[str, list[Plan]],
    evaluate: Callable[[list[nn.Module]], list[Outcomes]],
    tolerance: float | None,
    greater_is_better: bool,
) -> Comparison:
    """`plans` has each recipe's plan from each calibration. `evaluate` is `outcomes_of` on the data."""
    models = {label: [apply(model, plan) for plan in own] for label, own in plans.items()}
    models = {_FLOAT: [independent_copy(model).eval()], **models}
    everything = iter(evaluate([own for repeats in models.values() for own in repeats]))
    outcomes = {label: [next(everything) for _ in repeats] for label, repeats in models.items()}
    samples = len(reference := outcomes[_FLOAT][0])
    scores = {}
    for label, repeats in outcomes.items():
        each = [bootstrap(partial(_scores, own), samples, _RESAMPLES) for own in repeats]
        scores[label] = {name: pooled([own[name] for own in each]) for name in each[0]}
    judged = next(name for name in ("score", "agreement", "cosine", "output_error") if name in scores[_FLOAT])
    if not np.isfinite(exact := scores[_FLOAT][judged]).all():
        raise ValueError(f"The float model's {judged} is not a number.")
    is_higher_better = greater_is_better if judged == "score" else judged != "output_error"
    rows, contenders = {}, []
    for label, own in scores.items():
        flip = _flip(outcomes[label][0], reference) if judged == "score" else _flip_of_agreement(reference)
        change = difference(own[judged], exact, samples, flip)
        rows[label] = {"bits": plans[label][0].bits if label in plans else float_bits(model)}
        rows[label]["megabytes"] = megabytes(models[label][0])
        rows[label] |= dict.fromkeys(_FIDELITY, math.nan) | {name: values[0] for name, values in own.items()}
        if judged == "score":
            rows[label] |= {"delta": change.delta, "delta_low": change.delta_low, "delta_high": change.delta_high}
        if label in recipes:
            loss = Loss.of(change, is_higher_better)
            if judged != "score":  # nothing is closer to FP32 than FP32
                loss = replace(loss, least=max(loss.least, 0.0))
            contender = Contender(
                label=label,
                megabytes=rows[label]["megabytes"],
                loss=loss,
                distance=own.get("kl", own["output_error"])[0],
                is_per_tensor=is_per_tensor(recipes[label]),
            )
            contenders.append(contender)
    if tolerance is None:
        tolerance = abs(exact[0]) / 100 if judged == "score" else 1.0
    decision = answer(contenders, judged, tolerance, samples)
    table = Comparison(pd.DataFrame.from_dict(rows, "index").rename_axis("recipe"))
    table.answer, table.choice = decision.text, decision.choice
    table.plans = {label: repeats[0] for label, repeats in plans.items()}
    table.attrs["answer"] = decision.text
    return table


def _flip_of_agreement(reference: Outcomes) -> float:
    """A sample with one prediction agrees wholly or not at all."""
    return 100.0 * all(outcome["positions"] == 1 for outcome in reference)
