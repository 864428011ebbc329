"""Each figure that the papers publish, beside ours, with a verdict: python -m quantlib_tasks.reports.claims FOLDER"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from quantlib.files import write_text

from ..metrics import readings, scores
from ..settings import model_options, table_options
from . import figures, tables
from .publish import table_results
from .verdicts import VERDICTS, Claim, Row, SavedTable, judged, on_a_stand_in, tested, untested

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
_HARDWARE = """## Hardware

The paper makes two claims and names no baseline, so each is judged under every reading.
The first is the most natural."""


def _subnormals(row: Row | None) -> Iterator[Claim]:
    names = ("resnet50's mean over the formats, with subnormals minus without", "Its deviation, without minus with")
    if not row:
        yield from (untested(name, "", "`make table4`") for name in names)
        return
    with_them, without = (tables.subnormal_scores(list(row.values()), flag) for flag in (False, True))
    yield judged(names[0], 75.86 - 58.69, scores.gap(with_them.mean(0), without.mean(0), [row["fp32"]]))
    yield judged(names[1], 29.49 - 1.12, scores.gap(without.std(0), with_them.std(0), [row["fp32"]]))


def _under_one_percent(row: Row, recipe: str) -> Claim:
    """AMCT's models have 7 or 8 billion parameters."""
    rise = 100 * tables.resampled([row[recipe]]) / tables.resampled([row["fp32"]])
    change = scores.gap(rise, np.full_like(rise, 100), [row["fp32"]])
    found = readings.verdict(pd.Series([change.delta_low, change.delta_high]), 1)
    claim = f"{recipe}'s rise in {row['fp32']['model']}'s perplexity, in percent"
    return on_a_stand_in(Claim(claim, "under 1", tables.interval(change._asdict(), ""), found))


def _shares(rows: dict[str, Row]) -> Iterator[Claim]:
    if not {"resnet50", "mobilenetv2"} <= rows.keys():
        yield untested("The formats' shares and errors by layer (Figures 3 to 5)", "", "`make figures`")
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
        yield tested(
            f"E3M4 has the largest share of {model}'s tensors",
            "dominates",
            f"{shares.get('e3m4', 0):.0%}",
            shares.idxmax() == "e3m4",
        )
        yield tested(
            f"INT8's share in {model} is from {low:.0%} to {high:.0%}", words, f"{int8:.0%}", low < int8 <= high
        )
        yield tested(f"E2M5's share in {model} is under 10%", "rare", f"{e2m5:.0%}", e2m5 < 0.1)
    errors = figures.input_errors(rows["mobilenetv2"])
    best = errors.idxmin(axis=1)
    for name, part, which in (("int8", best[:20], "first 20"), ("e3m4", best[20:], "other")):
        wins = int((part == name).sum())
        yield tested(
            f"{name} has the least input error in most of mobilenetv2's {which} layers",
            "best",
            f"{wins} of {len(part)}",
            2 * wins > len(part),
        )
    ratio = float(np.exp(np.log(errors.e2m5 / errors.int8).abs().median()))
    yield tested("E2M5's error is typically within a factor of 2 of INT8's", "tracks INT8", f"{ratio:.2f}", ratio < 2)


def _hardware(path: Path) -> Iterator[Claim]:
    found = [*readings.findings(pd.read_csv(path))] if path.exists() else []
    if not found:
        yield untested("The hardware's area and power", "under 5% more; comparable", "`make hardware`")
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
    gap = {table: SavedTable(table, rows, saved["seeds"]).gap for table, rows in saved.items()}
    for pair, published in _TASK_GAPS.items():
        yield from (gap["table2"](task, *pair, figure) for task, figure in zip(_VISION, published, strict=True))
    yield from (gap[table](model, a, b, figure) for table, model, a, b, figure in _MODEL_GAPS)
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
        yield tested(
            f"Choosing FP6 by resolution is at least 1.5 times as fast ({', '.join(timed)})",
            "1.5",
            f"{by_mse / by_step:.1f}",
            by_mse >= 1.5 * by_step,
        )
    else:
        yield untested("Choosing FP6 by resolution is faster", "1.5", "`make table5`")
    yield from _shares(saved["figures"])
    yield from (claim._replace(section=_HARDWARE) for claim in _hardware(folder / "hardware.csv"))
    for model, (exact, cast, searched) in _HIFLOAT8.items():
        yield gap["hifloat8"](model, "hif8_cast", "fp32", cast - exact)
        yield gap["hifloat8"](model, "hif8_ofmr", "fp32", searched - exact)
    for table in ("hifloat8", "amct"):
        for model in (own for own in table_options(table)["models"] if model_options(own)["task"] == "perplexity"):
            yield gap[table](model, "hif8_ofmr", "hif8_quantile", -1, True)
            yield gap[table](model, "hif8_quantile", "hif8_cast", -1, True)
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
    decided = frame.verdict[(frame.section == VERDICTS) & ~frame.verdict.str.startswith("not tested")]
    finding = f"Of the {len(decided)} claims that we could test on the papers' own models: {_counted(decided)}"
    parts = ["# The published claims, beside our results", finding if len(decided) else "", _PREFACE.strip()]
    if len(differences := _differences(folder)):
        parts += ["What the code's two main differences are worth:", tables.grid(differences, "pipe")]
    for section, own in frame.groupby("section", sort=False):
        parts += [section, _counted(own.verdict)]
        parts.append(own.drop(columns="section").to_markdown(index=False, disable_numparse=True))
    write_text(path := folder / "claims.md", "\n\n".join(filter(None, parts)) + "\n")
    return path


if __name__ == "__main__":
    print(f"Saved {write(Path(sys.argv[1] if sys.argv[1:] else 'outputs'))}")
