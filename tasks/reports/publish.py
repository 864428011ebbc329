"""Copy finished tables, with the records behind them, from the output folder to results/."""

import argparse
import json
import shutil
import sys
from pathlib import Path

import pandas as pd

from quantlib.files import write_text

from ..metrics.scores import over_seeds
from ..settings import options_of
from ..store import Result, Store, read_result
from . import hardware

RESULTS = Path("results")
ENERGIES = Path("quantlib/mac/energy.csv")  # ships with the library, for mac.cost


def _records(folder: Path, table: str) -> dict[str, dict[str, list[Result]]]:
    """Behind a saved table, by row and then by column. A cell has one for each seed."""
    rows: dict[str, dict[str, list[Result]]] = {}
    if (path := folder / f"{table}.csv").exists() and "id" in (frame := pd.read_csv(path, dtype=str)):
        cells = frame.dropna(subset="id").drop_duplicates(["row", "column"]).fillna("")
        for cell in cells.to_dict("records"):
            names = (cell.get("seed_ids") or cell["id"]).split()
            rows.setdefault(cell["row"], {})[cell["column"]] = [read_result(Store(folder).path(own)) for own in names]
    return rows


def table_results(folder: Path, table: str) -> dict[str, dict[str, Result]]:
    """A saved table's results, by row and then by column."""
    return {name: {label: _cell(row, label) for label in row} for name, row in _records(folder, table).items()}


def _cell(row: dict[str, list[Result]], label: str) -> Result:
    if len(row[label]) == 1:
        return row[label][0]
    reference = next(cell[0] for cell in row.values() if cell[0]["format"] == "fp32")
    return over_seeds(row[label], reference)


def _results_in(folder: Path, tables: list[str]) -> dict[str, Result]:
    cells = (cell for table in tables for row in _records(folder, table).values() for cell in row.values())
    return {result["id"]: result for cell in cells for result in cell}


def publish(output: Path, tables: list[str], destination: Path = RESULTS) -> None:
    for table in tables:
        if not (path := output / f"{table}.csv").exists():
            raise ValueError(f"There is no {path}. Run `make {table}` first.")
        if "Failed: " in path.read_text(encoding="utf-8"):
            raise ValueError(f"{path} has a row that failed.")
    if on_sample := [name for name, result in _results_in(output, tables).items() if result["data"] == "sample"]:
        raise ValueError(f"{on_sample[0]} ran on the embedded sample, which gives no result to publish.")
    for name, result in _results_in(output, tables).items():
        for layer in result.get("layers", []):
            for side in ("input", "weight"):
                layer.pop(f"{side}_histogram", None)  # most of a record's size
        write_text(Store(destination).path(name), json.dumps(result, ensure_ascii=False, separators=(",", ":")) + "\n")
    destination.mkdir(exist_ok=True)
    for table in tables:
        for path in [
            output / f"{table}.csv",
            output / f"{table}.md",
            *(output.glob("figure?.png") if table == "figures" else output.glob(f"{table}.png")),
        ]:
            shutil.copyfile(path, destination / path.name)
    cited = _results_in(destination, options_of("table"))
    for path in (destination / "runs").glob("*.json"):
        if path.stem not in cited:
            path.unlink()


def publish_hardware(output: Path, destination: Path = RESULTS, energies: Path = ENERGIES) -> None:
    if missing := [name for name in hardware.FILES if not (output / name).exists()]:
        raise ValueError(f"There is no {output / missing[0]}. Run `make hardware` first, with its models.")
    if (pd.read_csv(output / "hardware_accuracy.csv").data == "sample").any():
        raise ValueError("`make hardware` ran on the embedded sample, which gives no result to publish.")
    for name in hardware.FILES:
        shutil.copyfile(output / name, energies if name == "hardware_energy.csv" else destination / name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make publish", description=__doc__)
    parser.add_argument("tables", nargs="+", choices=[*options_of("table"), "hardware"])
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="the folder that the tables were run in")
    arguments = parser.parse_args()
    try:
        publish(arguments.output, [name for name in arguments.tables if name != "hardware"])
        if "hardware" in arguments.tables:
            publish_hardware(arguments.output)
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
