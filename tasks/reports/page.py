"""One self-contained HTML report for a model's results."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantlib.files import write_text
from quantlib.formats import get_format
from quantlib.recipes import label_of

from .. import digests
from ..metrics.scores import headline
from ..store import BINS_PER_OCTAVE, OCTAVES, Result, Store, slug
from . import chart, comparison, frames, tables

_WORST = 8
_SIDES = ("input", "weight")


def write(store: Store, results: Mapping[str, Result], tolerance: float | None = None) -> Path:
    first = next(iter(results.values()))
    parts = [
        (label, own["id"], own.get("plan_files"), own.get("seeds"), own.get("damage")) for label, own in results.items()
    ]
    path = store.folder / "reports" / f"{slug(first['model'], first['data'], digests.of_data(parts, tolerance))}.html"
    if not path.exists():
        write_text(path, render(results, tolerance))
    return path


def render(results: Mapping[str, Result], tolerance: float | None) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    results = {_label(label, result): result for label, result in results.items()}
    plans = {label: result for label, result in results.items() if result.get("layers")}
    first = next(iter(results.values()))
    layers = [layer for result in plans.values() for layer in result["layers"]]
    return environment.get_template("page.html.jinja").render(
        results=results,
        first=first,
        plans=plans,
        answer=comparison.answer_to(results, tolerance),
        table=comparison.shown(results),
        chart=chart.score_against_size(results),
        metric=headline(first),
        tables=tables,
        formats={layer[f"{side}_format"] for layer in layers for side in _SIDES if f"{side}_histogram" in layer},
        grid=_grid,
        outline=_outline,
        shares=_shares,
        worst=_worst,
        decibels=lambda error: f"{-10 * math.log10(error):.1f}" if error else "∞",
        width=OCTAVES * 10,
    )


def _label(label: str, result: Result) -> str:
    """A table's column may bear a plain recipe's name, with options set on the command line."""
    own = label_of(result["format"], frames.changed_options(result))
    return label if own in (label, result["format"]) else f"{label}: {own}"


def _worst(result: Result) -> list[dict[str, Any]]:
    """The layers that hurt most, each with its share of all the layers' damage."""
    layers, total = {layer["layer"]: layer for layer in result["layers"]}, sum(result["damage"].values())
    ranked = list(result["damage"].items())[:_WORST]
    return [layers[name] | {"damage": damage, "share": damage / (total or 1)} for name, damage in ranked]


def _grid(name: str) -> str:
    """An SVG path with a tick at each positive value of the format, on the histograms' axis."""
    format = get_format(name)
    positions = (10 * (OCTAVES - 1 + math.log2(value / format.target)) for value in format.finite_values if value > 0)
    return "".join(f"M{x:.2f} 27v7" for x in positions if 0 <= x <= 10 * OCTAVES)


def _outline(histogram: list[float]) -> str:
    """An SVG path. Heights are rounded up and then square-rooted, so that thin tails show."""
    counts = [math.ceil(count) for count in reversed(histogram)]
    heights = (25 * (1 - math.sqrt(count / (max(counts) or 1))) for count in counts)
    return "M0 25" + "".join(f"V{height:.1f}h{10 / BINS_PER_OCTAVE:g}" for height in heights) + "V25z"


def _shares(layers: list[dict[str, Any]], side: str) -> str:
    counts = Counter(layer[f"{side}_format"] for layer in layers if f"{side}_format" in layer)
    return ", ".join(f"{name} × {count}" for name, count in counts.most_common())  # noqa: RUF001
