"""Tables for the terminal, Markdown, LaTeX and CSV."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tabulate import tabulate

from quantlib.files import write_text

from ..metrics.scores import gap, headline, values_of
from ..store import Result
from . import chart, findings, frames, zero_shot
from .formats import format_table

SAMPLE_NOTE = (
    "The embedded sample is crops of a few photos, and some sentences. It has no labels, so its rows show the distance "
    "from FP32 on those inputs, not accuracy: kl is 0 for an equal output, and lower is better. For real scores, set "
    "QUANTLIB_DATA to a folder of data sets (see docs/data.md), or data.path to your own."
)
_TITLES = {
    "kl": "KL from FP32, in nats",
    "select_seconds": "Seconds to choose the formats",
    "megabytes": "Size in MB, with whatever stays in float at its full width",
    "agreement": "Agreement with FP32, in percent",
}


@dataclass
class Row:
    name: str
    task: str | None
    results: dict[str, Result] = field(default_factory=dict)  # by column
    reason: str = ""  # why it has none
    remedy: str = ""  # the same in plain words, with what to do


def number(value: float, metric: str, sign: str = "") -> str:
    return f"{value:{sign}.3g}" if metric == "kl" else f"{value:{sign}.2f}"


def interval(score: Mapping[str, float], metric: str) -> str:
    delta, low, high = (number(score[key], metric, "+") for key in ("delta", "delta_low", "delta_high"))
    return f"{delta} [{low}, {high}]"


def resampled(results: Sequence[Result]) -> np.ndarray:
    """The mean headline score of some results: on the plain set, then on each resample."""
    return np.mean([values_of(result, headline(result)) for result in results], 0)


def median_gap(own: Sequence[Result], other: Sequence[Result]) -> dict[str, float]:
    """Of each model's difference. Unlike the mean, it cannot be decided by one model that collapses."""
    gaps = np.median([resampled([a]) - resampled([b]) for a, b in zip(own, other, strict=True)], 0)
    return gap(gaps, np.zeros_like(gaps), own[:1])._asdict()


def sizes(results: Mapping[str, Result]) -> str:
    first, calibration = next(iter(results.values())), max(result["n_calibration"] for result in results.values())
    unit = f"windows of {first['protocol']['window']:,} tokens" if "window" in first["protocol"] else "samples"
    return f"{first['data']}, {first['n_eval']:,} {unit}" + (f" ({calibration:,} to calibrate)" if calibration else "")


def notes_of(results: Mapping[str, Result]) -> list[str]:
    """Each once. Those that differ only in their first word, a format's name, are merged."""
    subjects = defaultdict(list)
    for note in dict.fromkeys(note for result in results.values() for note in result.get("notes", ())):
        subject, _, rest = note.partition(" ")
        subjects[rest].append(subject)
    return [f"{'Each of ' * (len(names) > 1)}{findings.joined(names)} {rest}" for rest, names in subjects.items()]


def provenance(results: Mapping[str, Result]) -> str:
    checkpoint = next(iter(results.values()))["checkpoint"]
    name = checkpoint.rpartition("/")[2] if "://" in checkpoint else checkpoint
    devices = ", ".join(dict.fromkeys(result["device"] for result in results.values()))
    return ". ".join([f"{sizes(results)}; {name}; on {devices}", " ".join(notes_of(results))]).removesuffix(". ")


def _kind_of_score(row: Row) -> object:
    result = next(iter(row.results.values()))
    return result["is_labelled"] or headline(result)


def _with_means(rows: list[Row]) -> list[tuple[str, list[Row]]]:
    """Each row alone, and after each task's rows those that can be averaged."""
    by_task, lines = defaultdict(list), []
    for row in rows:
        by_task[row.task].append(row)
    for task, own in by_task.items():
        lines += [(row.name, [row]) for row in own]
        done = [row for row in own if not row.reason]
        if len(done) > 1 and len({_kind_of_score(row) for row in done}) == 1:
            lines.append((f"{'GLUE' if task == 'text' else task} mean ({len(done)} of {len(own)})", done))
    return lines


def _change(results: list[Result], own: np.ndarray, baseline: np.ndarray) -> dict[str, float]:
    return gap(own, baseline, results)._asdict()


def _not_run(rows: list[Row]) -> list[str]:
    names = defaultdict(list)
    for row in (row for row in rows if row.reason):
        names[row.remedy].append(row.name)
    return [f"Not run: {', '.join(own)}. {remedy}" for remedy, own in names.items()]


def _sections(table: Mapping[str, Any], rows: list[Row]) -> tuple[dict[str, pd.DataFrame], list[dict[str, Any]]]:
    """The tables to show, by title, and the long form of the same."""
    columns = list(table["columns"])
    baseline = next((label for label, recipe in table["columns"].items() if recipe == "fp32"), None)
    scores, deltas, others = [], [], defaultdict(list)
    long: list[dict[str, Any]] = []
    for name, members in _with_means(rows) if table.get("means") else [(row.name, [row]) for row in rows]:
        if members[0].reason:
            long.append({"row": name, "model": name, "task": members[0].task, "reason": members[0].reason})
            continue
        cells = {label: [row.results[label] for row in members] for label in columns}
        metrics = {headline(result) for result in cells[columns[0]]}
        metric = metrics.pop() if len(metrics) == 1 else "glue_score"
        values = {label: resampled(results) for label, results in cells.items()}
        changes = {label: _change(cells[label], values[label], values[baseline or label]) for label in columns}
        scores.append([name, metric, *(number(values[label][0], metric) for label in columns)])
        is_sample = cells[columns[0]][0]["data"] == "sample"
        if not is_sample:
            deltas.append([name, *(interval(changes[label], metric) for label in columns if label != baseline)])
        if baseline and len(members) > 2 and not is_sample:
            medians = (median_gap(cells[label], cells[baseline]) for label in columns if label != baseline)
            deltas.append([name.replace(" mean ", " median "), *(interval(own, metric) for own in medians)])
        for label, results in cells.items():
            if len(members) == 1:
                long += [{"row": name, "column": label, **record} for record in frames.records(results[0])]
            else:
                shared = {"model": "mean", "task": members[0].task, "format": results[0]["format"], "metric": metric}
                long.append({"row": name, "column": label, **shared, **changes[label]})
        extras = dict.fromkeys([*table.get("also", []), *["agreement"] * is_sample])
        for extra in (own for own in extras if own != metric and len(members) == 1):
            found = [cells[label][0] for label in columns if label != baseline]
            shown = [result["scores"].get(extra, {}).get("value", result.get(extra)) for result in found]
            others[extra].append([name, *("" if value is None else number(value, extra) for value in shown)])
    quantized = ["model", *(label for label in columns if label != baseline)]
    sections = {"": pd.DataFrame(scores, columns=["model", "metric", *columns])}
    if baseline and deltas:
        sections["Minus FP32, with the paired bootstrap's 95% interval"] = pd.DataFrame(deltas, columns=quantized)
    sections |= {_TITLES.get(extra, extra): pd.DataFrame(lines, columns=quantized) for extra, lines in others.items()}
    if len(answers := zero_shot.shown({row.name: row.results for row in rows})):
        sections[zero_shot.TITLE] = answers
    if table["name"] == "table4" and deltas:
        sections["Over the formats: mean and standard deviation"] = _spread(rows)
    return sections, long


def subnormal_scores(results: Sequence[Result], without: bool) -> np.ndarray:
    chosen = [r for r in results if r["format"] != "fp32" and r["format"].endswith("_nosub") == without]
    return np.array([resampled([result]) for result in chosen])


def _spread(rows: list[Row]) -> pd.DataFrame:
    lines = []
    for row in (row for row in rows if not row.reason):
        groups = (subnormal_scores(list(row.results.values()), without)[:, 0] for without in (False, True))
        lines.append([row.name, *(f"{group.mean():.2f} ± {group.std():.2f}" for group in groups)])
    return pd.DataFrame(lines, columns=["model", "with subnormals", "without"])


def escaped(text: object) -> str:
    """For Markdown. Underscores inside a word, and brackets with no link after them, are already plain."""
    return re.sub(r"([\\`*<>|&]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:]))", r"\\\1", " ".join(str(text).split()))


def grid(frame: pd.DataFrame, style: str, bold: Mapping[str, list[str]] | None = None) -> str:
    """`bold` has columns for Markdown to stress, by the row's first cell."""
    if style == "pipe":
        names, frame = frame.iloc[:, 0], frame.map(escaped)
        for name, columns in (bold or {}).items():
            frame.loc[names == name, columns] = "**" + frame.loc[names == name, columns] + "**"
        frame = frame.rename(columns=escaped)
    return tabulate(frame, "keys", style, showindex=False, disable_numparse=True)


def write(folder: Path, table: Mapping[str, Any], rows: list[Row], command: str) -> str:
    """Save the table in all its forms, and return the one for the terminal."""
    if table["name"] == "table1":
        sections = {"": (long := format_table()).astype(str).fillna("")}
    else:
        sections, records = _sections(table, rows)
        long = pd.DataFrame(records, columns=["row", "column", *frames.COLUMNS, "reason"])
    on_sample = any(result["data"] == "sample" for row in rows for result in row.results.values())
    warning = [SAMPLE_NOTE] if on_sample else []
    notes = [f"{row.name}: {provenance(row.results)}" for row in rows if not row.reason] + _not_run(rows)
    done = {row.name: row.results for row in rows if not row.reason}
    best = {name: findings.best_of(cells) for name, cells in done.items()}
    summarise = findings.of_frontier if table["name"] == "frontier" else findings.finding
    opening = [summarise([*done.values()]), *warning]
    text, markdown, latex = [table["title"], *warning], [f"# {escaped(table['title'])}", *map(escaped, opening)], []
    for title, frame in sections.items():
        text += [title, grid(frame, "simple")]
        markdown += [title and f"## {title}", grid(frame, "pipe", None if title else best)]
        latex.append(f"% {title or table['title']}\n{grid(frame, 'latex_booktabs')}")
    markdown += [
        "## Data and command",
        "\n".join(f"- {escaped(note)}" for note in notes),
        f"    {' '.join(command.split())}",
    ]
    comments = "\n".join(f"% {' '.join(line.split())}" for line in (*warning, *notes, command))
    stem = folder / table["name"]
    frames.write_csv(stem.with_suffix(".csv"), long)
    write_text(stem.with_suffix(".md"), "\n\n".join(filter(None, markdown)) + "\n")
    write_text(stem.with_suffix(".tex"), "\n\n".join([comments, *latex]) + "\n")
    if table["name"] == "figures":
        from .figures import draw

        notes += [f"Saved {path}" for path in draw(folder, done)]
    if table["name"] == "frontier" and done:
        chart.save_frontiers(folder / "frontier.png", done)
        notes.append(f"Saved {folder / 'frontier.png'}")
    return "\n\n".join(filter(None, [*text, "\n".join(notes), f"Saved {stem}.csv, .md and .tex"]))
