"""Results as long-form tables, a row per metric."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from quantlib.files import write_text
from quantlib.recipes import RECIPE_NAMES, get_recipe

from ..store import Result, Store

_FIRST = ("model", "task", "format", "data")
_PROVENANCE = (
    "bits",
    "megabytes",
    "n_eval",
    "n_calibration",
    "mac_share",
    "select_seconds",
    "seed",
    "seeds",
    "checkpoint",
    "revision",
    "device",
    "dtype",
    "id",
    "seed_ids",
)
# column: the inputs that it tells apart
_DIGESTS = {"data_digest": ("data",), "code_digest": ("model_code", "model_imports")}
COLUMNS = [
    *_FIRST,
    "metric",
    "value",
    "delta",
    "delta_low",
    "delta_high",
    "options",
    "settings",
    *_PROVENANCE,
    *_DIGESTS,
    "protocol",
    "versions",
    "notes",
]


def changed_options(result: Result) -> dict[str, Any]:
    """Where the result's recipe differs from the one of that name."""
    named = get_recipe(result["format"]).describe() if result["format"] in RECIPE_NAMES else {}
    own, defaults = result["recipe"], vars(get_recipe("fp32"))
    return {key: own.get(key, defaults.get(key)) for key in own | named if own.get(key) != named.get(key)}


def records(result: Result) -> list[dict[str, Any]]:
    shared = {key: result.get(key) for key in (*_FIRST, *_PROVENANCE)}
    inputs = result.get("inputs", {})
    shared |= {column: "+".join(inputs[name] for name in names if name in inputs) for column, names in _DIGESTS.items()}
    shared["notes"] = " ".join(result.get("notes", ()))
    nested = {"options": changed_options(result)} | {
        key: result.get(key) for key in ("settings", "protocol", "versions")
    }
    shared |= {key: json.dumps(value, ensure_ascii=False) if value else "" for key, value in nested.items()}
    return [{**shared, "metric": metric, **score} for metric, score in result["scores"].items()]


def long_form(results: Iterable[Result]) -> pd.DataFrame:
    return pd.DataFrame([record for result in results for record in records(result)], columns=COLUMNS)


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    def as_text(cell: Any) -> Any:
        """A spreadsheet would run such a cell as a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    frame = frame.map(as_text, na_action="ignore").rename(columns=as_text)
    write_text(path, frame.to_csv(index=False, float_format="%.8g", lineterminator="\n"))


def write_results(store: Store) -> None:
    # Another process may add a result meanwhile, and then have its fuller file replaced by this one.
    written = None
    while written != (present := set((store.folder / "runs").glob("*.json"))):
        write_csv(store.folder / "results.csv", long_form(store.everything()))
        written = present
