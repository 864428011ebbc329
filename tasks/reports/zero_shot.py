"""Zero-shot scores as tables."""

from collections.abc import Mapping

import pandas as pd

from ..store import Result

Rows = Mapping[str, Mapping[str, Result]]  # by model, then by label
TITLE = "Zero-shot accuracy, minus FP32's with its 95% interval, and the percentage of answers that flip"


def long_form(rows: Rows) -> pd.DataFrame:
    records = [
        {"model": model, "format": label, "task": task, "questions": own["questions"], "metric": metric, **score}
        for model, results in rows.items()
        for label, result in results.items()
        for task, own in result.get("zero_shot", {}).items()
        for metric, score in own["scores"].items()
    ]
    return pd.DataFrame(records)


def shown(rows: Rows) -> pd.DataFrame:
    """A row per model and format, and a column per task, with the task's first metric."""
    lines = []
    for model, results in rows.items():
        for label, result in results.items():
            cells = {}
            for task, own in result.get("zero_shot", {}).items():
                metric, score = next(iter(own["scores"].items()))
                change = "{delta:+.1f} [{delta_low:+.1f}, {delta_high:+.1f}]".format(**score)
                more = "" if result["format"] == "fp32" else f" ({change}; {own['scores']['flips']['value']:.1f} flip)"
                cells[f"{task}: {metric} on {own['questions']:,}"] = f"{score['value']:.1f}{more}"
            lines += [{"model": model, "format": label} | cells] if cells else []
    return pd.DataFrame(lines).fillna("")
