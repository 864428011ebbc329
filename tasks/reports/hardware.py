"""The page and the figure that set accuracy against area."""

from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd

from quantlib.files import write_text

from ..metrics.readings import AREA_LIMIT, findings, span
from . import frames, tables

FILES = ("hardware.md", "hardware.csv", "hardware_accuracy.csv", "hardware_energy.csv", "hardware.png")
_METHOD = (
    "Each range is over the synthesis scripts. Every netlist equals the reference on {checked:,} dot products or more. "
    "Each unit does 32 products of 8 bits a cycle, unless FP8 runs at FP16's rate. Area is in {area_unit} and delay "
    "in {delay_unit}, in the library {library}. docs/hardware.md says what the flow leaves out."
)


def _readings(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "reading": own.name,
            "more area": span(own.extra_area, "+.1%"),
            "under 5% of a chip that is at most this much units": span(
                (AREA_LIMIT / own.extra_area.abs()).clip(0, 1), ".0%"
            ),
            "delay, times": span(own.delay, ".2f"),
            "FP8's energy over the baseline's INT8": span(own.energy, ".2f"),
            "over its own INT8": span(own.own_energy, ".2f"),
        }
        for own in findings(table)
    )


def _designs(table: pd.DataFrame) -> pd.DataFrame:
    alike = table[(table.input_format == table.weight_format) | (table.unit == "decoder")]
    rows = []
    for (design, unit), own in alike.groupby(["design", "unit"], sort=False):
        energies = own.groupby("input_format", sort=False).energy.mean().dropna()
        energy = ", ".join(f"{name} {value:.2f}" for name, value in energies.items())
        rows.append([design, unit, span(own.area, ",.0f"), span(own.delay, ".3g"), energy])
    return pd.DataFrame(rows, columns=["formats", "unit", "area", "delay", "energy of a product (INT8 alone is 1)"])


def _with_areas(accuracy: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    areas = table.groupby(["design", "unit"]).area.agg(least_area="min", most_area="max")
    return accuracy.join(areas, ["design", "unit"])


def _accuracy(points: pd.DataFrame) -> pd.DataFrame:
    def cells(own: Any) -> list[str]:
        area = span(pd.Series([own.least_area, own.most_area]), ",.0f")
        score = [tables.number(own.value, own.metric), tables.interval(own._asdict(), own.metric)]
        return [own.model, own.set, own.accumulator_bits, area, own.metric, *score, tables.number(own.kl, "kl")]

    columns = ["model", "formats", "accumulator bits", "area", "metric", "score", "minus FP32, 95% interval", "KL"]
    return pd.DataFrame(map(cells, points.itertuples()), columns=columns)


def _draw(path: Path, points: pd.DataFrame, area_unit: str) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((5.5 * points.model.nunique() + 1, 4.2), layout="constrained")
    grid = figure.subplots(1, points.model.nunique(), squeeze=False)
    for axes, (model, of_model) in zip(grid.flat, points.groupby("model", sort=False), strict=True):
        for number, (name, own) in enumerate(of_model.groupby("set", sort=False)):
            area, spread = (own.most_area + own.least_area) / 2000, (own.most_area - own.least_area) / 2000
            style = {"color": f"C{number}", "label": name.replace("$", r"\$"), "elinewidth": 0.6}
            axes.errorbar(area, own.kl, xerr=spread, fmt=f"-{'osD^v<>'[number % 7]}", **style)
            for bits, x, y, side in zip(own.accumulator_bits, area, own.kl, cycle([(4, 5), (-14, -11)]), strict=False):
                axes.annotate(bits, (x, y), side, textcoords="offset points", fontsize=8, color=f"C{number}")
        title = f"{model}, {of_model.n_eval.iloc[0]} samples".replace("$", r"\$")
        axes.set(title=title, xlabel=f"area, 1,000 {area_unit}", ylabel="KL from FP32", yscale="log")
    axes.legend(title="numbers are the\naccumulator's bits", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=110)


def write(folder: Path, table: pd.DataFrame, accuracy: pd.DataFrame, notes: list[str], command: str) -> str:
    """Save the page, its data and its figure, and return the page for the terminal."""
    is_reference = (table.design == "int8") & table.unit.str.contains("32-bit")
    table["energy"] = table.energy / table.script.map(table[is_reference].groupby("script").energy.mean())
    frames.write_csv(folder / "hardware.csv", table)
    frames.write_csv(folder / "hardware_accuracy.csv", accuracy)
    by_pair = table.dropna(subset="energy").groupby(["design", "unit", "input_format", "weight_format"], sort=False)
    frames.write_csv(folder / "hardware_energy.csv", by_pair[["area", "energy"]].mean().round(3).reset_index())
    sections = {"The paper's claim": _readings(table), "Each design": _designs(table)}
    (folder / "hardware.png").unlink(missing_ok=True)
    if len(accuracy):
        _draw(folder / "hardware.png", points := _with_areas(accuracy, table), table.area_unit[0])
        sections["Accuracy on each unit"] = _accuracy(points)
    sections = {title: frame for title, frame in sections.items() if len(frame)}
    notes = [_METHOD.format_map({**table.iloc[0], "checked": int(table.checked.min())}), *notes]
    opening = [f"{own.name}: {span(own.extra_area, '+.0%')} in area." for own in findings(table)][:1]
    parts = ["# Accuracy against area", *opening, *["![KL against area](hardware.png)"] * bool(len(accuracy))]
    parts += [f"## {title}\n\n{tables.grid(frame, 'pipe')}" for title, frame in sections.items()]
    parts += ["## Data and command", "\n".join(f"- {tables.escaped(note)}" for note in notes), f"    {command}"]
    write_text(folder / "hardware.md", "\n\n".join(parts) + "\n")
    shown = [f"{title}\n\n{tables.grid(frame, 'simple')}" for title, frame in sections.items()]
    return "\n\n".join([*shown, "\n".join(notes), f"Saved {folder / 'hardware.md'}, with its data and figure"])
