"""The report's chart of a score against size."""

import base64
import io
from collections.abc import Mapping

from ..store import Result


def score_against_size(results: Mapping[str, Result], metric: str) -> str:
    """An SVG image, as a data URL. Each bar is the paired 95% interval around FP32's score."""
    from matplotlib.figure import Figure  # slow to import

    axes = (figure := Figure((9, 3.6), layout="constrained")).subplots()
    for number, (label, result) in enumerate(results.items()):
        score = result["scores"][metric]
        bar = [[max(score["delta"] - score["delta_low"], 0)], [max(score["delta_high"] - score["delta"], 0)]]
        size = result["megabytes"] * 1.012**number  # formats of one size would hide each other's bars
        plain = label.replace("$", r"\$")
        axes.errorbar(size, score["value"], bar, fmt="osD^v<>p"[number % 8], capsize=3, label=plain)
    axes.axhline(score["value"] - score["delta"], color="grey", linewidth=0.8, linestyle="--", zorder=0)
    axes.set(xlabel="megabytes (points are nudged apart)", ylabel=metric, xlim=(0, None))
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
