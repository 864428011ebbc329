"""Each figure that the papers publish, beside ours, with a verdict: python -m quantlib_tasks.reports.claims FOLDER"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from quantlib.evaluation.intervals import Difference
from quantlib.files import write_text

from ..metrics import readings, scores
from ..settings import model_options, table_options
from ..store import Result
from . import figures, tables
from .publish import table_results

Row = dict[str, Result]
_VISION = ("classification", "detection", "segmentation")
# Each minus the second recipe, for the three vision tasks.
_TASK_GAPS = {
    ("all_mixed", "int8"): (4.6, 1.0, 3.8),
    ("all_mixed", "mixed_fp8"): (0.07, 0.0, 0.09),
    ("mixed_fp8_r", "int8"): (4.23, 0.50, 3.46),
    ("limited_mix", "int8"): (4.48, 0.95, 3.73),
}
_MODEL_GAPS = [
    ("table2", "mobilenetv2", "mixed_fp8", "int8", 3.99),
    ("table2", "resnet50", "mixed_fp8", "int8", 0.53),
    ("table2", "mobilenetv2", "nia", "int8", -3.04),
    ("table2", "pspnet", "nia", "all_mixed", -0.01),
    ("table5", "pspnet", "mixed_fp6_r", "mixed_fp6", 1.72),
    ("table5", "unet", "mixed_fp6_r", "mixed_fp6", 2.63),
]
_GLUE = {"fp32": 83.93, "int8": 79.68, "nia": 83.51, "mixed_fp8": 83.69, "mixed_fp8_r": 83.65}
_GLUE |= {"all_mixed": 83.72, "limited_mix": 83.72, "w4a8": 82.04}
# Luo et al.: float, unscaled cast, searched scales.
_HIFLOAT8 = {"resnet18": (69.76, 68.98, 69.48), "resnet50": (76.13, 74.85, 75.44), "vit": (81.07, 80.86, 80.91)}
_STAND_INS = ("detr", "espnet", "bert", "gpt2", "smollm2")
_ON_A_STAND_IN = {"reproduced": "agrees", "contradicted": "differs"}
_PREFACE = """`make claims` writes this page from the tables in its folder. Each table states its own data and command.

A difference in score is ours with its paired bootstrap 95% interval. Its verdict follows this rule:

| Our interval | Verdict |
|---|---|
| Excludes 0, has the published sign, and holds the published figure | reproduced |
| Excludes 0 and has the published sign, but not its size | same direction |
| Holds both 0 and the published figure | too close to call |
| Anything else | contradicted |

A claim with no interval states its own test. The hardware's ranges are over synthesis scripts, and one that spans the
limit is too close to call. The intervals cover the choice of evaluation samples, and not that of the checkpoint.
Where a claim counts its calibrations, they cover the choice of those samples too. With this many 95% intervals, two or
three may miss by chance.

## Where we differ

- Checkpoints. The paper does not name its own. Our ResNets are torchvision's, which HiFloat8's paper used and which fit
  this one's Table 4. Sensitivity to 8 bits varies much between checkpoints of one architecture.
- Models. A task's mean covers the models that ran, which each claim names. DETR and ESPNet are not in the paper:
  they stand in for its four detectors and four segmenters.
  One model that collapses under INT8 can carry a mean, so the median difference stands beside it.
- Data. Each table states how much of its data set it takes. The paper mentions no subsets.
- Protocol. We follow the paper's text where its code differs, as docs/recipes.md lists.
"""
_VERDICTS = "## Verdicts"
_HARDWARE = """## Hardware

The paper makes two claims and names no baseline, so each is judged under every reading.
The first is the most natural."""
_ON_STAND_INS = """## Tested only on a stand-in

These ran on another model than the paper's, or on other weights, so they neither confirm nor refute its figure: they
only agree with it or differ. Our BERT saw less training data, and scores 7 points below the paper's."""


class Claim(NamedTuple):
    claim: str
    published: str
    ours: str
    verdict: str
    section: str = _VERDICTS


def verdict(published: float, low: float, high: float, any_size: bool = False) -> str:
    holds_figure = low <= published <= high
    if low <= 0 <= high:
        return "too close to call" if holds_figure or any_size else "contradicted"
    if published * low <= 0:
        return "contradicted"
    return "reproduced" if holds_figure or any_size else "same direction"


def _untested(claim: str, published: str, need: str) -> Claim:
    return Claim(claim, published, "", f"not tested: needs {need}")


def _judged(claim: str, published: float, change: Difference, any_size: bool = False) -> Claim:
    gap = change._asdict()
    shown = ("above 0" if published > 0 else "below 0") if any_size else f"{published:+.2f}"
    return Claim(
        claim, shown, tables.interval(gap, ""), verdict(published, gap["delta_low"], gap["delta_high"], any_size)
    )


def _gap(
    rows: dict[str, Row],
    seeds: dict[str, Row],
    table: str,
    where: str,
    a: str,
    b: str,
    published: float,
    any_size: bool = False,
) -> Claim:
    """`where` is a row, a task, or the beginning of a task's name. `seeds` has some rows over several calibrations."""
    chosen = {name: row for name, row in rows.items() if name == where or row["fp32"]["task"].startswith(where)}
    if abs(published) < 1:
        chosen |= {name: seeds[name] for name in chosen if {a, b} <= seeds.get(name, {}).keys()}
    if not chosen:
        return _untested(
            f"{a} minus {b}, {where}",
            "" if any_size else f"{published:+.2f}",
            f"`make {table}` with the weights and data for {where}",
        )
    label = f"{a} minus {b}, {where}" + ("" if where in chosen else f" ({', '.join(chosen)})")
    label += "'s perplexity" if any(row["fp32"]["task"] == "perplexity" for row in chosen.values()) else ""
    own, other = (tables.resampled([row[recipe] for row in chosen.values()]) for recipe in (a, b))
    sides = [[row[recipe] for row in chosen.values()] for recipe in (a, b)]
    if pooled := {name: row[a]["seeds"] for name, row in chosen.items() if "seeds" in row[a]}:
        label += f", {max(pooled.values())} calibrations" + ("" if where in chosen else f" of {', '.join(pooled)}")
    claim = _judged(label, published, scores.gap(own, other, sides[0]), any_size)
    median = f"; median {tables.interval(tables.median_gap(*sides), '')}" if len(chosen) > 2 else ""
    claim = claim._replace(ours=claim.ours + median)
    return _on_a_stand_in(claim) if all(_is_stand_in(result, table) for result in sides[0]) else claim


def _on_a_stand_in(claim: Claim) -> Claim:
    return claim._replace(verdict=_ON_A_STAND_IN.get(claim.verdict, claim.verdict), section=_ON_STAND_INS)


def _is_stand_in(result: Result, table: str) -> bool:
    """Of the two papers, only HiFloat8's says which weights it took: torchvision's."""
    has_other_weights = table == "hifloat8" and not result["checkpoint"].endswith(".tv_in1k")
    return has_other_weights or result["model"].startswith(_STAND_INS)


def _tested(claim: str, published: str, ours: str, holds: bool) -> Claim:
    return Claim(claim, published, ours, "reproduced" if holds else "contradicted")


def _subnormals(row: Row | None) -> Iterator[Claim]:
    names = ("resnet50's mean over the formats, with subnormals minus without", "Its deviation, without minus with")
    if not row:
        yield from (_untested(name, "", "`make table4`") for name in names)
        return
    with_them, without = (tables.subnormal_scores(list(row.values()), flag) for flag in (False, True))
    yield _judged(names[0], 75.86 - 58.69, scores.gap(with_them.mean(0), without.mean(0), [row["fp32"]]))
    yield _judged(names[1], 29.49 - 1.12, scores.gap(without.std(0), with_them.std(0), [row["fp32"]]))


def _under_one_percent(row: Row, recipe: str) -> Claim:
    """AMCT's models have 7 or 8 billion parameters."""
    rise = 100 * tables.resampled([row[recipe]]) / tables.resampled([row["fp32"]])
    change = scores.gap(rise, np.full_like(rise, 100), [row["fp32"]])
    found = readings.verdict(pd.Series([change.delta_low, change.delta_high]), 1)
    claim = f"{recipe}'s rise in {row['fp32']['model']}'s perplexity, in percent"
    return _on_a_stand_in(Claim(claim, "under 1", tables.interval(change._asdict(), ""), found))


def _shares(rows: dict[str, Row]) -> Iterator[Claim]:
    if not {"resnet50", "mobilenetv2"} <= rows.keys():
        yield _untested("The formats' shares and errors by layer (Figures 3 to 5)", "", "`make figures`")
        return
    for model, (low, high, words) in {
        "resnet50": (0, 1 / 3, "a distant second"),
        "mobilenetv2": (1 / 3, 2 / 3, "about half"),
    }.items():
        shares = (
            figures.layers(rows[model], "all_mixed")[["input_format", "weight_format"]]
            .stack()
            .value_counts(normalize=True)
        )
        int8, e2m5 = shares.get("int8", 0), shares.get("e2m5", 0)
        yield _tested(
            f"E3M4 has the largest share of {model}'s tensors",
            "dominates",
            f"{shares.get('e3m4', 0):.0%}",
            shares.idxmax() == "e3m4",
        )
        yield _tested(
            f"INT8's share in {model} is from {low:.0%} to {high:.0%}", words, f"{int8:.0%}", low < int8 <= high
        )
        yield _tested(f"E2M5's share in {model} is under 10%", "rare", f"{e2m5:.0%}", e2m5 < 0.1)
    errors = figures.input_errors(rows["mobilenetv2"])
    best = errors.idxmin(axis=1)
    for name, part, which in (("int8", best[:20], "first 20"), ("e3m4", best[20:], "other")):
        wins = int((part == name).sum())
        yield _tested(
            f"{name} has the least input error in most of mobilenetv2's {which} layers",
            "best",
            f"{wins} of {len(part)}",
            2 * wins > len(part),
        )
    ratio = float(np.exp(np.log(errors.e2m5 / errors.int8).abs().median()))
    yield _tested("E2M5's error is typically within a factor of 2 of INT8's", "tracks INT8", f"{ratio:.2f}", ratio < 2)


def _hardware(path: Path) -> Iterator[Claim]:
    found = [*readings.findings(pd.read_csv(path))] if path.exists() else []
    if not found:
        yield _untested("The hardware's area and power", "under 5% more; comparable", "`make hardware`")
    for own in found:
        area = readings.span(own.extra_area, "+.1%"), readings.verdict(own.extra_area, readings.AREA_LIMIT)
        yield Claim(f"Area: {own.name}", "under 5% more", *area)
    for own in found[:1]:
        share = readings.span(readings.AREA_LIMIT / own.extra_area, ".0%")
        claim = "Area of a whole chip, if its units are a quarter of it as in TPU v1"
        ours = f"{readings.span(own.extra_area / 4, '+.1%')}; under 5% up to {share} of the chip"
        yield Claim(claim, "under 5% more", ours, readings.verdict(own.extra_area / 4, readings.AREA_LIMIT))
    for own in found:
        energies = {"the baseline": own.energy, "the same unit": own.own_energy}
        for where, ratio in ((where, ratio) for where, ratio in energies.items() if ratio.notna().any()):
            claim = f"FP8's energy over INT8's in {where} is under {readings.COMPARABLE}: {own.name}"
            yield Claim(claim, "comparable", readings.span(ratio, ".2f"), readings.verdict(ratio, readings.COMPARABLE))


def claims(folder: Path) -> Iterator[Claim]:
    saved = {
        table: {
            name: {result["format"]: result for result in row.values()}
            for name, row in table_results(folder, table).items()
            if all(result["is_labelled"] for result in row.values())
        }
        for table in ("table2", "table3", "table4", "table5", "hifloat8", "amct", "figures", "seeds")
    }
    gap = {table: partial(_gap, rows, saved["seeds"], table) for table, rows in saved.items()}
    for pair, published in _TASK_GAPS.items():
        yield from (gap["table2"](task, *pair, figure) for task, figure in zip(_VISION, published, strict=True))
    yield from (gap[table](*rest) for table, *rest in _MODEL_GAPS)  # type: ignore[arg-type, index]
    for task in _VISION:
        yield from (gap["table2"](task, "nia", mixed, -1, True) for mixed in ("mixed_fp8", "all_mixed"))
    yield from (
        gap["table3"]("glue", recipe, "fp32", score - _GLUE["fp32"]) for recipe, score in list(_GLUE.items())[1:]
    )
    yield from _subnormals(saved["table4"].get("resnet50"))
    if timed := {name: row for name, row in saved["table5"].items() if "select_seconds" in row["mixed_fp6"]}:
        rows = timed.values()
        by_mse, by_step = (
            sum(row[recipe]["select_seconds"] for row in rows) for recipe in ("mixed_fp6", "mixed_fp6_r")
        )
        yield _tested(
            f"Choosing FP6 by resolution is at least 1.5 times as fast ({', '.join(timed)})",
            "1.5",
            f"{by_mse / by_step:.1f}",
            by_mse >= 1.5 * by_step,
        )
    else:
        yield _untested("Choosing FP6 by resolution is faster", "1.5", "`make table5`")
    yield from _shares(saved["figures"])
    yield from (claim._replace(section=_HARDWARE) for claim in _hardware(folder / "hardware.csv"))
    for model, (exact, cast, searched) in _HIFLOAT8.items():
        yield gap["hifloat8"](model, "hif8_cast", "fp32", cast - exact)
        yield gap["hifloat8"](model, "hif8_ofmr", "fp32", searched - exact)
    for table in ("hifloat8", "amct"):
        for model in (own for own in table_options(table)["models"] if model_options(own)["task"] == "perplexity"):
            for pair in (("hif8_ofmr", "hif8_quantile"), ("hif8_quantile", "hif8_cast")):
                claim = gap[table](model, *pair, -1, True)
                yield claim._replace(claim=claim.claim + ", under AMCT's protocol" * (table == "amct"))
    yield from (_under_one_percent(row, name) for row in saved["amct"].values() for name in row if name != "fp32")


def _differences(folder: Path) -> pd.DataFrame:
    """Each column that follows the authors' code, minus the same recipe as we run it."""
    lines = []
    for model, row in table_results(folder, "differences").items():
        for label, theirs in row.items():
            if (ours := row[label.partition(",")[0]]) is not theirs:
                change = scores.gap(tables.resampled([theirs]), tables.resampled([ours]), [ours])
                gap = tables.interval(change._asdict(), "")
                lines.append(
                    [model, label, gap, f"{theirs['scores']['kl']['value'] / ours['scores']['kl']['value']:.2f}"]
                )
    return pd.DataFrame(lines, columns=["model", "as in the authors' code", "score minus ours", "KL over ours"])


def _counted(verdicts: pd.Series) -> str:
    counts = verdicts.map(lambda own: own.partition(":")[0]).value_counts()
    return ", ".join(f"{count} {name}" for name, count in counts.items()) + "."


def write(folder: Path) -> Path:
    frame = pd.DataFrame(claims(folder))
    tested = frame.verdict[(frame.section == _VERDICTS) & ~frame.verdict.str.startswith("not tested")]
    finding = f"Of the {len(tested)} claims that we could test on the papers' own models: {_counted(tested)}"
    parts = ["# The published claims, beside our results", finding if len(tested) else "", _PREFACE.strip()]
    if len(differences := _differences(folder)):
        parts += ["What the code's two main differences are worth:", tables.grid(differences, "pipe")]
    for section, own in frame.groupby("section", sort=False):
        parts += [section, _counted(own.verdict)]
        parts.append(own.drop(columns="section").to_markdown(index=False, disable_numparse=True))
    write_text(path := folder / "claims.md", "\n\n".join(filter(None, parts)) + "\n")
    return path


if __name__ == "__main__":
    print(f"Saved {write(Path(sys.argv[1] if sys.argv[1:] else 'outputs'))}")
