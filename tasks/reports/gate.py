"""Has accuracy dropped, from FP32's or from a baseline's? A check fails on a drop that is too large and not chance."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from quantlib.evaluation.answer import Loss
from quantlib.evaluation.intervals import Difference, difference, samples_needed

from ..errors import listed
from ..metrics.scores import flip_of, gap, judged, loss_of, values_of
from ..store import Result
from . import baselines, tables

Results = Mapping[str, Result]
_FLOAT_NOISE = 1e-4  # another order of summation moves a perplexity by less, but on every sample alike


@dataclass(frozen=True, kw_only=True)
class Check:
    label: str
    against: str
    metric: str
    before: float
    after: float
    change: str
    limit: str
    has_failed: bool
    remarks: tuple[str, ...] = ()


def against_float(results: Results, max_drop: float) -> Iterator[Check]:
    for label, result in results.items():
        if result["format"] != "fp32":
            change = Difference(**result["scores"][judged(result)])
            yield _score_check(label, "FP32", result, change, max_drop)


def against_baseline(
    results: Results, baseline: baselines.Baseline, max_drop: float, max_growth: float | None
) -> Iterator[Check]:
    for label, partner in baselines.partners(baseline, list(results)).items():
        result, stored = results[label], baseline["results"][partner]
        if (metric := judged(result)) not in stored["resampled"]:
            raise ValueError(f"The baseline has no {metric}. Write it again with gate.update=true.")
        if label == "fp32" and not result["is_labelled"]:
            continue
        against = "the baseline" if label == partner else f"the baseline's {partner}"
        change = gap(*_paired(result, stored, metric), [result], metric)
        yield _score_check(label, against, result, change, max_drop, *_moved_layers(label, result, stored))
        error = baselines.error_metric(result)
        if max_growth is not None and error and label != "fp32" and error in stored["resampled"]:
            yield _error_check(label, against, result, stored, error, max_growth)


def _paired(result: Result, stored: Result, metric: str) -> tuple[np.ndarray, np.ndarray]:
    own, theirs = values_of(result, metric), values_of(stored, metric)
    own[0] = float(f"{own[0]:.6g}")  # as a baseline has it
    return own[: len(theirs)], theirs[: len(own)]


def _score_check(label: str, against: str, result: Result, change: Difference, limit: float, *remarks: str) -> Check:
    loss = loss_of(change, metric := judged(result))
    has_failed = loss.value > limit and loss.least > _FLOAT_NOISE * abs(change.value)
    has_spread = bool(flip_of(metric, result["task"]) or loss.standard_error)
    if has_spread and not has_failed:
        remarks += tuple(_blind_spot(f"{label} against {against}", loss, limit, result["n_eval"]))
    return Check(
        label=label,
        against=against,
        metric=metric,
        before=change.value - change.delta,
        after=change.value,
        change=tables.interval(change._asdict(), metric) if has_spread or change.delta else "none",
        limit=f"{limit:g} worse",
        has_failed=has_failed,
        remarks=remarks,
    )


def _blind_spot(subject: str, loss: Loss, limit: float, samples: int) -> Iterator[str]:
    smallest = loss.half_width
    if not limit:
        yield f"{subject}: {samples:,} samples are too few to see a drop of less than about {smallest:.2g}."
    elif smallest > limit:
        needed = samples_needed(samples, smallest, loss.standard_error, limit)
        yield (
            f"{subject}: {samples:,} samples are too few to see a drop of {limit:g}. "
            f"They see one of about {smallest:.2g}; about {needed:,} samples would do."
        )


def _moved_layers(label: str, result: Result, stored: Result) -> Iterator[str]:
    then, now = stored["formats"], baselines.formats_of(result)
    moved = [layer for layer in then | now if then.get(layer) != now.get(layer)]
    if moves := [f"{layer} ({then.get(layer, 'float')} to {now.get(layer, 'float')})" for layer in moved]:
        yield f"{label} has other formats than the baseline in {listed(moves)}."


def _error_check(label: str, against: str, result: Result, stored: Result, metric: str, max_growth: float) -> Check:
    """In ratios, where the samples' own sizes cancel. KL grows with the error's square."""
    own, theirs = _paired(result, stored, metric)
    limit = max_growth**2 if metric == "kl" else max_growth
    growth = difference(np.log((own + 1e-12) / (theirs + 1e-12)), np.zeros(len(own)), result["n_eval"])
    ratio, low, high = (math.exp(min(value, 100)) for value in growth[1:4])
    return Check(
        label=label,
        against=against,
        metric=metric,
        before=theirs[0],
        after=own[0],
        change="none" if (own == theirs).all() else f"x{ratio:.3g} [{low:.3g}, {high:.3g}]",
        limit=f"x{limit:.3g}",
        has_failed=ratio > limit and low > 1,
    )


def verdict(checks: list[Check]) -> str:
    failures = [
        f"{check.label}'s {check.metric} is {tables.number(check.after, check.metric)}, against "
        f"{tables.number(check.before, check.metric)} for {check.against}"
        for check in checks
        if check.has_failed
    ]
    return f"The gate failed: {'; '.join(failures)}." if failures else "The gate passed."


def _table(checks: list[Check]) -> pd.DataFrame:
    rows = [
        [
            *(check.label, check.against, check.metric),
            *(tables.number(value, check.metric) for value in (check.before, check.after)),
            *(check.change, check.limit, "FAILED" if check.has_failed else "passed"),
        ]
        for check in checks
    ]
    return pd.DataFrame(rows, columns=["format", "against", "metric", "was", "is", "change [95%]", "limit", ""])


def as_text(checks: list[Check]) -> str:
    remarks = [remark for check in checks for remark in check.remarks]
    return "\n".join([tables.grid(_table(checks), "simple"), *remarks, verdict(checks)])


def as_markdown(checks: list[Check], results: Results) -> str:
    first = next(iter(results.values()))
    remarks = [remark for check in checks for remark in check.remarks]
    remarks += [tables.SAMPLE_NOTE] * (first["data"] == "sample") + tables.notes_of(results)
    parts = [
        f"## Accuracy of {tables.escaped(first['model'])}",
        f"**{tables.escaped(verdict(checks))}**",
        tables.grid(_table(checks), "pipe"),
        "\n".join(f"- {tables.escaped(remark)}" for remark in [f"Data: {tables.sizes(results)}.", *remarks]),
    ]
    return "\n\n".join(parts) + "\n"
