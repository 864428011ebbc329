"""The paper's hardware claims name no baseline. These are the ways to read them, and what each one measures."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pandas as pd

DECODERS = ("e4m3fn", "hif8")
AREA_LIMIT = 0.05
COMPARABLE = 1.25  # the paper gives no figure for power
_FP8, _WIDE = ("e5m2", "e4m3", "e3m4", "e2m5"), ("fp16", "bf16")
_PAPER, _USUAL, _INT8 = ("int8", *_FP8, *_WIDE), ("int8", *_WIDE), ("int8",)


class Reading(NamedTuple):
    name: str
    formats: tuple[str, ...]
    baseline: tuple[str, ...]
    summations: tuple[str, ...]
    fp11_lanes: int = 2


READINGS = (
    Reading("The paper's unit, against INT8, FP16 and BF16", _PAPER, _USUAL, ("aligned", "tree")),
    Reading("The same, with FP8 at FP16's rate", _PAPER, _USUAL, ("aligned", "tree"), fp11_lanes=1),
    Reading("The paper's unit, against one with two FP8 formats", _PAPER, ("int8", *_FP8[:2], *_WIDE), ("aligned",)),
    Reading("INT8 and four FP8 formats, against INT8 alone", ("int8", *_FP8), _INT8, ("aligned",)),
    Reading("E4M3FN alone, against INT8 alone", ("e4m3fn",), _INT8, ("fixed", "aligned", "tree")),
)


def name_of(formats: Iterable[Any]) -> str:
    return "+".join(sorted(map(str, formats), key=lambda name: (name != "int8", name in _WIDE, name)))


class Finding(NamedTuple):
    name: str
    extra_area: pd.Series  # each of these has a value for each synthesis script
    delay: pd.Series
    energy: pd.Series  # of FP8 in the unit, over that of INT8 in the baseline
    own_energy: pd.Series  # the same over INT8's in the unit itself


def _select(table: pd.DataFrame, formats: tuple[str, ...], summation: str, fp11_lanes: int) -> pd.DataFrame:
    own = table[(table.design == name_of(formats)) & (table.summation == summation)]
    return own[own.fp11_lanes == fp11_lanes]


def _mean(rows: pd.DataFrame, column: str, formats: Iterable[str] | None = None) -> pd.Series:
    if formats:
        rows = rows[rows.input_format.isin(formats) & rows.weight_format.isin(formats)]
    return rows.groupby("script")[column].mean()


def findings(table: pd.DataFrame) -> Iterator[Finding]:
    for reading in READINGS if table.summation.notna().any() else ():
        for summation in reading.summations:
            own = _select(table, reading.formats, summation, reading.fp11_lanes)
            baseline, fp8 = _select(table, reading.baseline, summation, 2), _mean(own, "energy", (*_FP8, "e4m3fn"))
            yield Finding(
                f"{reading.name} ({summation})",
                _mean(own, "area") / _mean(baseline, "area") - 1,
                _mean(own, "delay") / _mean(baseline, "delay"),
                fp8 / _mean(baseline, "energy", _INT8),
                fp8 / _mean(own, "energy", _INT8),
            )


def verdict(values: pd.Series, limit: float) -> str:
    """On a claim that a figure is below a limit."""
    return "reproduced" if values.max() < limit else "contradicted" if values.min() >= limit else "too close to call"


def span(values: pd.Series, style: str) -> str:
    ends = dict.fromkeys(f"{own:{style}}" for own in (values.min(), values.max()))
    return "" if values.isna().all() else " to ".join(ends)
