"""Charts of a score, and of KL, against stored size."""

import base64
import io
from collections.abc import Mapping
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd

from ..metrics.scores import headline
from ..store import Result

PEERS = Path(__file__).with_name("peers.csv")  # `make bench ARGS=budgets` writes it
Results = Mapping[str, Result]  # by label


def _draw(axes: Any, results: Results, metric: str) -> None:
    """Each bar is the paired 95% interval around FP32's score. A line joins the plans for budgets of bits."""
    quantized = {label: own for label, own in results.items() if own["format"] != "fp32"} or results
    frontier = sorted((own for own in quantized.values() if "bits" in own["recipe"]), key=lambda own: own["megabytes"])
    if frontier:
        _points(axes, frontier, metric, 1, fmt="-o", color="black", label="auto, for each budget")
    others = [(label, result) for label, result in quantized.items() if result not in frontier]
    for number, (label, result) in enumerate(others):
        nudge = 1.004**number  # formats of one size would hide each other's bars
        _points(axes, [result], metric, nudge, fmt="sD^v<>pP"[number % 8], label=label.replace("$", r"\$"))
    score = next(iter(results.values()))["scores"][metric]
    if metric == "kl" and all(own["scores"]["kl"]["value"] > 0 for own in quantized.values()):
        axes.set_yscale("log")
    else:
        axes.axhline(score["value"] - score["delta"], color="grey", linewidth=0.8, linestyle="--", zorder=0)
    axes.set(xlabel="megabytes", ylabel="KL from FP32" if metric == "kl" else f"{metric} (dashed: FP32)")


def _points(axes: Any, results: list[Result], metric: str, nudge: float, **style: Any) -> None:
    scores = [result["scores"][metric] for result in results]
    below = [max(score["delta"] - score["delta_low"], 0) for score in scores]
    above = [max(score["delta_high"] - score["delta"], 0) for score in scores]
    sizes = [nudge * result["megabytes"] for result in results]
    axes.errorbar(sizes, [score["value"] for score in scores], [below, above], capsize=3, **style)


def _draw_peers(axes: Any, peers: pd.DataFrame, result: Result, metric: str) -> None:
    """Those that were scored on as many samples of the same model."""
    is_alike = (peers.checkpoint == result["checkpoint"]) & (peers.data == result["data"])
    is_alike &= (peers.n_eval == result["n_eval"]) & (peers.window == result["protocol"].get("window", 0))
    for marker, (tool, own) in zip(cycle("x+*1"), peers[is_alike].groupby("tool", sort=False), strict=False):
        own = own.sort_values("megabytes")
        axes.plot(own.megabytes, own[metric], f":{marker}", color="dimgrey", label=tool)


def _figure(rows: Mapping[str, Results], peers: pd.DataFrame | None = None) -> Any:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((10, 3.4 * len(rows)), layout="constrained")
    for part, (name, results) in zip(figure.subfigures(len(rows), squeeze=False).flat, rows.items(), strict=True):
        first = next(iter(results.values()))
        metrics = dict.fromkeys([headline(first), *({"kl"} & first["scores"].keys())])
        for axes, metric in zip(part.subplots(1, len(metrics), squeeze=False).flat, metrics, strict=True):
            _draw(axes, results, metric)
            if peers is not None:
                _draw_peers(axes, peers, first, metric)
        part.suptitle(name.replace("$", r"\$"))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def score_against_size(results: Results) -> str:
    """An SVG image, as a data URL."""
    _figure({"": results}).savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def save_frontiers(path: Path, rows: Mapping[str, Results]) -> None:
    _figure(rows, pd.read_csv(PEERS)).savefig(path, dpi=110)
