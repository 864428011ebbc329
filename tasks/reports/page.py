"""One self-contained HTML report for a model's results."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantlib.files import write_text
from quantlib.formats import get_format

from .. import digests
from ..store import BINS_PER_OCTAVE, OCTAVES, Result, Store, slug
from . import frames, tables

_WORST = 8


def write(store: Store, results: Mapping[str, Result]) -> Path:
    first = next(iter(results.values()))
    digest = digests.of_data([(label, result["id"], result.get("plan_files")) for label, result in results.items()])
    path = store.folder / "reports" / f"{slug(first['model'], first['data'], digest)}.html"
    if not path.exists():
        write_text(path, render(results))
    return path


def render(results: Mapping[str, Result]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    plans = {label: result for label, result in results.items() if result.get("layers")}
    first = next(iter(results.values()))
    scores = [result["scores"][tables.headline(first)] for result in results.values()]
    ends = [0, *(score[key] for score in scores for key in ("delta", "delta_low", "delta_high"))]
    return environment.get_template("page.html.jinja").render(
        results=results,
        first=first,
        plans=plans,
        tables=tables,
        changed_options=frames.changed_options,
        position=lambda delta: round(5 + 190 * (delta - min(ends)) / (max(ends) - min(ends) or 1), 1),
        formats={
            layer[key]
            for result in plans.values()
            for layer in result["layers"]
            for key in ("input_format", "weight_format")
            if key in layer
        },
        grid=_grid,
        outline=_outline,
        shares=_shares,
        worst=lambda layers: sorted((layer for layer in layers if "error" in layer), key=lambda layer: -layer["error"])[
            :_WORST
        ],
        decibels=lambda error: f"{-10 * math.log10(error):.1f}" if error else "∞",
        width=OCTAVES * 10,
    )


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
