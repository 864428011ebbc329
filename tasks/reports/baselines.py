"""A baseline: what a later run needs of this one to compare with it, sample by sample, in a file to commit.

It holds each score on every bootstrap resample. Those are the same draws for every run on the same samples, so they
pair up as the samples themselves would, and the file does not grow with the data.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantlib.files import write_text

from ..metrics.scores import judged
from ..store import Result

VERSION = 1
Baseline = dict[str, Any]


def error_metric(result: Result) -> str | None:
    """The one that best shows the distance from FP32's output."""
    return next((metric for metric in ("output_error", "kl") if metric in result["scores"]), None)


def _entry(result: Result) -> dict[str, Any]:
    metrics = [judged(result), *filter(None, [result["format"] != "fp32" and error_metric(result)])]
    return {
        "scores": {metric: {"value": float(f"{score['value']:.6g}")} for metric, score in result["scores"].items()},
        "resampled": {metric: " ".join(f"{value:.6g}" for value in result["resampled"][metric]) for metric in metrics},
        "formats": formats_of(result),
    }


def formats_of(result: Result) -> dict[str, str]:
    """Each layer's, for its input and its weight."""
    sides = ("input_format", "weight_format")
    return {own["layer"]: "/".join(own.get(side, "fp32") for side in sides) for own in result.get("layers", ())}


def write(path: Path, results: Mapping[str, Result], samples_digest: str, **more: Any) -> None:
    first = next(iter(results.values()))
    header = {"quantlib_baseline": VERSION, **{key: first[key] for key in ("model", "data", "n_eval")}}
    entries = {label: _entry(result) for label, result in results.items()}
    write_text(path, json.dumps(header | {"samples": samples_digest, "results": entries} | more, indent=1) + "\n")


def read(path: Path) -> Baseline:
    if not path.is_file():
        raise ValueError(f"There is no baseline at {path}. Write one with gate.update=true, and commit it.")
    try:
        baseline = json.loads(path.read_text(encoding="utf-8-sig"))
        version = baseline["quantlib_baseline"]
        for entry in baseline["results"].values() if version == VERSION else ():
            entry["resampled"] = {metric: [*map(float, text.split())] for metric, text in entry["resampled"].items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or is not a baseline. Name another file, or delete it.") from error
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}, and this release reads {VERSION}.")
    return baseline


def check_data(path: Path, baseline: Baseline, samples_digest: str) -> None:
    if baseline["samples"] != samples_digest:
        raise ValueError(
            f"The baseline {path} is from other data ({baseline['data']}, {baseline['n_eval']:,} samples), so its "
            "samples do not pair with this run's. Use the same data, or write it again with gate.update=true."
        )


def partners(baseline: Baseline, labels: list[str]) -> dict[str, str]:
    """The baseline's format for each of these: its namesake, or where each run has just one format, that one."""
    stored, wanted = ([label for label in own if label != "fp32"] for own in (baseline["results"], labels))
    if len(stored) == len(wanted) == 1:
        return {"fp32": "fp32", wanted[0]: stored[0]}
    if lacking := [label for label in wanted if label not in stored]:
        raise ValueError(f"The baseline has no {lacking[0]}. Write it again with gate.update=true.")
    return {label: label for label in ("fp32", *wanted)}
