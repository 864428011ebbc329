"""Run the benchmarks, and put each one's table between its markers in the docs."""

import argparse
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from quantlib.files import write_text
from quantlib_tasks.cli.process import prepare_process

from . import budgets, casts, compressing, deployment, kernels, large, memory, models, quality, regression

ROOT = Path(__file__).parents[1]


def _span(values: pd.Series) -> str:
    ends = dict.fromkeys(f"{value:.2g}" if value < 10 else f"{value:.0f}" for value in (values.min(), values.max()))
    return "" if values.isna().all() else " to ".join(ends)


def _casts(device: str) -> pd.DataFrame:
    """A line per kind of work, with the range over its layouts or formats."""
    table = casts.run(device)
    table.to_csv(ROOT / "outputs" / f"casts-{device}.csv", index=False)
    is_plain, is_mac = table.work.str.startswith("fake_quantize"), table.work == "mac.matmul"
    kinds = table.work.str.partition(",")[0]
    table["work"] = kinds.where(~(is_plain | (kinds == "blocks")), kinds + " " + table.format)
    lines = []
    for (work, size), group in table.groupby(["work", "elements"], sort=False):
        limits = {"at most": group.max_ratio.max(), "peer at least": group.min_speedup.max()}
        target = ", ".join(f"{key} {value:g}x" for key, value in limits.items() if value > 0)
        target = "50 M/s" if is_mac[group.index].all() else target
        lines.append(
            {
                "work": work,
                "elements": f"{size >> 20}M",
                "our time": f"{_span(group.per_second / 1e6)} M MAC/s"
                if is_mac[group.index].all()
                else f"{_span(group.ratio)}x a copy",
                "best peer": " / ".join(group.best_peer.dropna().unique()),
                "its time over ours": _span(group.speedup),
                "target": target,
                "met": group.met.all() if target else None,
            }
        )
    return pd.DataFrame(lines)


_GPU_SECTIONS: dict[str, Callable[[], Any]] = {
    "cuda-casts": partial(_casts, "cuda"),
    "cuda-kernels": partial(kernels.run, "cuda"),
    "cuda-forward": partial(models.forward, "cuda"),
}
SECTIONS: dict[str, Callable[[], Any]] = {
    **(_GPU_SECTIONS if torch.cuda.is_available() else {}),
    "casts": partial(_casts, "cpu"),
    "forward": partial(models.forward, "cpu"),
    "kernels": partial(kernels.run, "cpu"),
    "onnx": deployment.run,
    "llm-compressor": compressing.run,
    "budgets": budgets.run,
    "ingredients": quality.ingredients,
    "large": large.run,
    "search": models.search,
    "memory": memory.run,
    "row": models.row,
    "sampling": quality.sampling,
    "sensitivity": quality.sensitivity,
    "regression": regression.run,
    "modelopt": quality.modelopt,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    usual = [name for name in SECTIONS if name != "budgets"]  # which alone takes hours
    parser.add_argument("sections", nargs="*", default=usual, help=f"any of: {', '.join(SECTIONS)}")
    if unknown := set(sections := parser.parse_args().sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()}; choose from {', '.join(SECTIONS)}")
    (ROOT / "outputs").mkdir(exist_ok=True)
    prepare_process()
    for name in sections:
        try:
            with torch.no_grad():
                frame = pd.DataFrame(SECTIONS[name]())
        except ValueError as error:
            sys.exit(f"error: {error}")
        frame = frame.assign(met=frame.met.map({True: "yes", False: "**no**"})) if "met" in frame else frame
        table = frame.astype(object).where(frame.notna(), None).to_markdown(index=False, floatfmt=".3g")
        print(f"\n{name}\n\n{table}", flush=True)
        for page in (ROOT / "docs").glob("*.md"):
            text, count = re.subn(
                f"(<!-- {name} -->).*?(<!-- end -->)", f"\\1\n{table}\n\\2", page.read_text(), flags=re.S
            )
            if count:
                write_text(page, text)


if __name__ == "__main__":
    main()
