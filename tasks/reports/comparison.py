"""One model's results side by side, and the answer."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from quantlib.evaluation.answer import Answer, Contender, answer
from quantlib.evaluation.intervals import Difference

from ..metrics.scores import FIDELITY, headline, judged, loss_of
from ..store import Result
from . import frames, tables, zero_shot

Results = Mapping[str, Result]  # by label
_HURTING = 3


def quantized(results: Results) -> Results:
    return {label: result for label, result in results.items() if result["format"] != "fp32"}


def tolerance_for(results: Results, tolerance: float | None) -> float:
    """By default a point, or 1% of FP32's perplexity."""
    if tolerance is not None:
        return tolerance
    score = next(iter(results.values()))["scores"].get("perplexity")
    return (score["value"] - score["delta"]) / 100 if score else 1.0


def answer_to(results: Results, tolerance: float | None) -> Answer | None:
    if not quantized(results):
        return None
    metric = judged(first := next(iter(results.values())))
    contenders = [_contender(label, result, metric) for label, result in quantized(results).items()]
    return answer(contenders, metric, tolerance_for(results, tolerance), first["n_eval"])


def _contender(label: str, result: Result, metric: str) -> Contender:
    scores = result["scores"]
    loss = loss_of(Difference(**scores[metric]), metric)
    distance = next((scores[name]["value"] for name in ("kl", "output_error") if name in scores), loss.value)
    return Contender(
        label=label, megabytes=result["megabytes"], loss=loss, distance=distance, is_per_tensor=result["is_per_tensor"]
    )


def shown(results: Results) -> pd.DataFrame:
    """A row per format, as text."""
    metric = headline(first := next(iter(results.values())))
    rows = []
    for label, result in results.items():
        scores, is_float = result["scores"], result["format"] == "fp32"
        row = {"format": label, "bits": f"{result['bits']:.3g}", "MB": f"{result['megabytes']:.4g}"}
        row[metric] = tables.number(scores[metric]["value"], metric)
        row["minus FP32 [95% interval]"] = "" if is_float else tables.interval(scores[metric], metric)
        rows.append(row | {name: tables.number(scores[name]["value"], name) for name in first["scores"]})
    return pd.DataFrame(rows)


def write_csv(path: Path, results: Results) -> None:
    rows = []
    for label, result in results.items():
        metric, scores = judged(result), result["scores"]
        row = {"format": label, "bits": result["bits"], "megabytes": result["megabytes"], "metric": metric}
        row |= {"score": scores[metric]["value"]} | {key: scores[metric][key] for key in Difference._fields[1:4]}
        rows.append(row | {name: scores[name]["value"] for name in FIDELITY if name in scores} | {"id": result["id"]})
    frames.write_csv(path, pd.DataFrame(rows))


def as_text(results: Results) -> str:
    first = next(iter(results.values()))
    lines = []
    for label, result in quantized(results).items():
        lines.append(f"{label} quantizes {result['mac_share']:.1%} of the multiply-accumulates.")
        if "damage" in result:
            lines[-1] += f" The layers that hurt most: {', '.join(list(result['damage'])[:_HURTING]) or 'the model'}."
    note = [tables.SAMPLE_NOTE] if first["data"] == "sample" else []
    title = f"{first['model']} ({first['checkpoint']}) on {tables.sizes(results)}"
    table = tables.grid(shown(results), "simple")
    if len(answers := zero_shot.shown({"": results})):
        table += f"\n\n{zero_shot.TITLE}\n\n{tables.grid(answers.drop(columns='model'), 'simple')}"
    return "\n\n".join(filter(None, [*note, title, table, "\n".join([*lines, *tables.notes_of(results)])]))
