"""How a published figure is judged against ours."""

from dataclasses import dataclass
from typing import NamedTuple

from quantlib.evaluation.intervals import Difference

from ..metrics import scores
from ..store import Result
from . import tables

Row = dict[str, Result]  # by format
_STAND_INS = ("detr", "espnet", "bert", "gpt2", "smollm2")
_ON_A_STAND_IN = {"reproduced": "agrees", "contradicted": "differs"}
VERDICTS = "## Verdicts"
_ON_STAND_INS = """## Tested only on a stand-in

These ran on another model than the paper's, or on other weights, so they neither confirm nor refute its figure: they
only agree with it or differ. Our BERT saw less training data, and scores 7 points below the paper's."""


class Claim(NamedTuple):
    claim: str
    published: str
    ours: str
    verdict: str
    section: str = VERDICTS


def verdict(published: float, low: float, high: float, any_size: bool = False) -> str:
    holds_figure = low <= published <= high
    if low <= 0 <= high:
        return "too close to call" if holds_figure or any_size else "contradicted"
    if published * low <= 0:
        return "contradicted"
    return "reproduced" if holds_figure or any_size else "same direction"


def untested(claim: str, published: str, need: str) -> Claim:
    return Claim(claim, published, "", f"not tested: needs {need}")


def judged(claim: str, published: float, change: Difference, any_size: bool = False) -> Claim:
    gap = change._asdict()
    shown = ("above 0" if published > 0 else "below 0") if any_size else f"{published:+.2f}"
    return Claim(
        claim, shown, tables.interval(gap, ""), verdict(published, gap["delta_low"], gap["delta_high"], any_size)
    )


def tested(claim: str, published: str, ours: str, holds: bool) -> Claim:
    return Claim(claim, published, ours, "reproduced" if holds else "contradicted")


def on_a_stand_in(claim: Claim) -> Claim:
    return claim._replace(verdict=_ON_A_STAND_IN.get(claim.verdict, claim.verdict), section=_ON_STAND_INS)


@dataclass(frozen=True)
class SavedTable:
    name: str
    rows: dict[str, Row]
    over_seeds: dict[str, Row]  # some of the same rows, over several calibrations

    def gap(self, where: str, a: str, b: str, published: float, any_size: bool = False) -> Claim:
        """Format `a` minus `b`. `where` is a row, a task, or the beginning of a task's name."""
        chosen = {name: row for name, row in self.rows.items() if name == where or _task(row).startswith(where)}
        if not chosen:
            need = f"`make {self.name}` with the weights and data for {where}"
            return untested(self._label(where, a, b, {}), "" if any_size else f"{published:+.2f}", need)
        if abs(published) < 1:
            chosen |= {name: row for name, row in self.over_seeds.items() if name in chosen and {a, b} <= row.keys()}
        own, other = ([row[name] for row in chosen.values()] for name in (a, b))
        change = scores.gap(tables.resampled(own), tables.resampled(other), own)
        claim = judged(self._label(where, a, b, chosen), published, change, any_size)
        if len(chosen) > 2:
            claim = claim._replace(ours=f"{claim.ours}; median {tables.interval(tables.median_gap(own, other), '')}")
        return on_a_stand_in(claim) if all(map(self._is_stand_in, own)) else claim

    def _label(self, where: str, a: str, b: str, rows: dict[str, Row]) -> str:
        label = f"{a} minus {b}, {where}"
        is_mean = bool(rows) and where not in rows
        if is_mean:
            label += f" ({', '.join(rows)})"
        if "perplexity" in map(_task, rows.values()):
            label += "'s perplexity"
        if pooled := {name: row[a]["seeds"] for name, row in rows.items() if "seeds" in row[a]}:
            label += f", {max(pooled.values())} calibrations" + (f" of {', '.join(pooled)}" if is_mean else "")
        return f"{label}, under AMCT's protocol" if self.name == "amct" else label

    def _is_stand_in(self, result: Result) -> bool:
        """Of the two papers, only HiFloat8's says which weights it took: torchvision's."""
        has_other_weights = self.name == "hifloat8" and not result["checkpoint"].endswith(".tv_in1k")
        return has_other_weights or result["model"].startswith(_STAND_INS)


def _task(row: Row) -> str:
    return str(row["fp32"]["task"])
