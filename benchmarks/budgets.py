"""Plans below 8 bits, ours beside the peers', each tool on one thread. It takes hours, and resumes."""

import copy
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
import transformers
from torch import Tensor, nn

import quantlib as ql
from quantlib.evaluation.sizes import megabytes
from quantlib.files import write_text
from quantlib_tasks.cli.process import prepare_process
from quantlib_tasks.reports import chart
from quantlib_tasks.settings import model_options, options_of
from quantlib_tasks.task import Task

from . import compressing
from .budget_peers import PEERS, Quantized
from .workloads import calibration_batches, scores_of, task_for

FOLDER = Path("outputs", "budgets")  # for what a peer keeps between its runs
RECORDS = Path("results", "budgets")
_TEXT = ("lm.window=512", f"lm.limit={compressing.SCORED_WINDOWS}", "lm.by_block=false")
_ONE_SIDE = {"input_bits": 16}


class Case(NamedTuple):
    settings: tuple[str, ...]  # the runner's
    samples: int  # to calibrate on
    budgets: dict[str, tuple[float, ...]]  # by tool
    options: dict[str, Any] = {}  # ours  # noqa: RUF012


_THREE = dict.fromkeys(("quantlib", "auto-round", "ModelOpt"), (4.25, 5, 6))
_BESIDE_MCT = dict.fromkeys(("quantlib", "MCT"), (4.1, 3.5, 4.5))
_CASES = {
    "smollm2": Case(("smollm2", *_TEXT), 32, _THREE | {"llm-compressor": (4.25,)}, _ONE_SIDE),
    "smollm2_nvfp4": Case(
        ("smollm2", *_TEXT),
        32,
        {"quantlib": (4.501,), "llm-compressor": (4.5,)},
        {"candidates": "nvfp4", "input_bits": 4},
    ),
    "smollm2_360m": Case(("smollm2_360m", *_TEXT), 8, {"quantlib": (4.25,), "llm-compressor": (4.25,)}, _ONE_SIDE),
    "resnet18": Case(("resnet18",), 128, _BESIDE_MCT),
    "mobilenetv2": Case(("mobilenetv2",), 128, _BESIDE_MCT),
    "resnet50": Case(("resnet50",), 64, {"quantlib": (4.5,)}),
    "vit": Case(("vit", "eval.limit=400"), 32, {"quantlib": (4.5,)}),
}


def _ours(task: Task, batches: list[Tensor], budgets: list[float], options: dict[str, Any]) -> Iterator[Quantized]:
    calibration = ql.calibrate(task.model, batches, forward=task.calibrate_on, hessians=True)
    for bits in budgets:
        plan = ql.select(calibration, "auto", batches=batches, bits=bits, **options)
        yield ql.apply(task.model, plan), plan.bits


def _theirs(task: Task, batches: list[Tensor], budgets: list[float], tool: str) -> Iterator[Quantized]:
    return (PEERS[tool](copy.deepcopy(task.model).requires_grad_(), batches, bits, FOLDER) for bits in budgets)


def _novels(windows: int = 4) -> Tensor:
    """LAMBADA's contexts: text unlike the calibration's."""
    path = Path(os.environ["QUANTLIB_DATA"], "zero-shot", "lambada_openai.jsonl")
    text = "\n".join(pd.read_json(path, lines=True, nrows=100).context)
    tokens = transformers.AutoTokenizer.from_pretrained(compressing.MODEL)(text, verbose=False).input_ids
    return torch.tensor(tokens[: windows * compressing.WINDOW]).view(windows, 1, -1)


def _timed[T](work: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def _scores(task: Task, quantized: nn.Module, bits: float, tool: str) -> dict[str, float]:
    layers = (own for name, own in task.model.named_modules() if name != "lm_head")
    weights = sum(own.weight.numel() for own in layers if isinstance(own, nn.Linear | nn.Conv2d))
    size = megabytes(quantized) if tool == "quantlib" else megabytes(task.model) - weights * (32 - bits) / 8e6
    other = {"other_kl": compressing.kl_between(quantized, task.model, _novels())} if "window" in task.protocol else {}
    sizes = {"bits": bits, "megabytes": size, "n_eval": len(task.splits.evaluation)}
    return sizes | scores_of(task, {tool: quantized})[tool] | other


@torch.no_grad()
def _measure(name: str, tool: str, budgets: list[float]) -> None:
    """The time is from the loaded model and decoded samples. A later budget reuses what it can of the first's work."""
    case = _CASES[name]
    task = task_for(*case.settings, f"calibration.samples={case.samples}")
    is_text = "window" in task.protocol
    batches = [*compressing.windows("wiki.valid.raw", case.samples)] if is_text else calibration_batches(task)
    made = _ours(task, batches, budgets, case.options) if tool == "quantlib" else _theirs(task, batches, budgets, tool)
    for budget in budgets:
        (quantized, bits), seconds = _timed(lambda: next(made))
        a_pass = _timed(lambda: [task.predict(task.model, batch) for batch in batches[:4]])[1] / 4 * len(batches)
        record = {"model": name, "tool": tool, "budget": budget, **_scores(task, quantized, bits, tool)}
        write_text(_path(name, tool, budget), json.dumps(record | {"s": seconds, "passes": seconds / a_pass}))


def _path(name: str, tool: str, budget: float) -> Path:
    return RECORDS / f"{name}-{tool}-{budget:g}.json"


def _records() -> Iterator[dict[str, Any]]:
    for name, case in _CASES.items():
        for tool, budgets in case.budgets.items():
            if missing := [str(budget) for budget in budgets if not _path(name, tool, budget).exists()]:
                command = [sys.executable, "-m", __name__, name, tool, *missing]
                subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"})
            yield from (json.loads(_path(name, tool, budget).read_text()) for budget in budgets)


def _save_for_the_frontier(table: pd.DataFrame) -> None:
    """Our weight-only plans too, since the frontier's own have 8-bit inputs."""
    is_text = table.top1.isna()
    points = table[table.model.isin(options_of("model")) & (is_text | (table.tool != "quantlib"))]
    points = points.assign(
        checkpoint=[model_options(name)["name"] for name in points.model],
        data=is_text.map({True: "wikitext-2", False: "imagenet"}),
        window=is_text * compressing.WINDOW,
        tool=points.tool.replace("quantlib", "auto") + is_text.map({True: ", weight-only", False: ""}),
    )
    columns = ["checkpoint", "data", "n_eval", "window", "tool", "megabytes", "top1", "perplexity", "kl"]
    write_text(chart.PEERS, points[columns].to_csv(index=False, float_format="%.4g"))


def shown(table: pd.DataFrame) -> pd.DataFrame:
    _save_for_the_frontier(table := table.sort_values(["model", "budget"], kind="stable"))
    scores = table.top1.fillna(table.perplexity).map("{:.2f}".format)
    costs = {"core-seconds": table.s.round().astype(int).astype(str), "FP32 passes": table.passes.round()}
    columns = {"bits": table.bits, "KL": table.kl, "KL, novels": table.other_kl, "top-1 or perplexity": scores}
    return table[["model", "tool"]].assign(**columns, **costs)


def run() -> pd.DataFrame:
    return shown(pd.DataFrame(_records()))


if __name__ == "__main__":
    prepare_process()
    FOLDER.mkdir(parents=True, exist_ok=True)
    _measure(sys.argv[1], sys.argv[2], [*map(float, sys.argv[3:])])
