"""Plans below 8 bits, ours beside the peers', each on one thread in a process of its own. It takes hours, and resumes."""

import copy
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from torch import Tensor

import quantlib as ql
from quantlib.evaluation.sizes import megabytes
from quantlib.files import write_text
from quantlib_tasks.cli.process import prepare_process
from quantlib_tasks.task import Task

from . import compressing
from .budget_peers import PEERS, Quantized
from .workloads import calibration_batches, scores_of, task_for

FOLDER = Path("outputs", "budgets")
_IMAGES = ["calibration.samples=128"]
_TEXT = ["lm.window=512", f"lm.limit={compressing.SCORED_WINDOWS}", "lm.samples=32", "lm.by_block=false"]
_BOTH_SIDES = 4.5  # a language model's budget for NVFP4 weights and inputs. Its others are weight-only
_CNN = dict.fromkeys(("quantlib", "MCT"), (3.5, 4.1, 4.5))
# model: its settings, and each tool's budgets
_CASES: dict[str, tuple[list[str], dict[str, tuple[float, ...]]]] = {
    "smollm2": (
        _TEXT,
        {
            "quantlib": (4.25, 4.5, 5, 6),
            "llm-compressor": (4.25, 4.5),
            "auto-round": (4.25, 5, 6),
            "ModelOpt": (4.25, 5, 6),
        },
    ),
    "smollm2_360m": (_TEXT, {"quantlib": (4.25,), "llm-compressor": (4.25,)}),
    "resnet18_tv": (_IMAGES, _CNN),
    "mobilenetv2": (_IMAGES, _CNN),
    "resnet50_tv": (_IMAGES, {"quantlib": (4.5,)}),
    "vit": (_IMAGES, {"quantlib": (4.5,)}),
}


def _ours(task: Task, batches: list[Tensor], bits: float) -> Quantized:
    options: dict[str, Any] = {"bits": bits}
    if "window" in task.protocol:
        options |= {"candidates": "nvfp4", "bits": 4.501, "input_bits": 4} if bits == _BOTH_SIDES else {"input_bits": 16}
    quantized = ql.quantize(task.model, batches, "auto", forward=task.calibrate_on, **options)
    return quantized, ql.plan_of(quantized).bits


def _novels(windows: int = 4) -> Tensor:
    """LAMBADA's contexts: text unlike the calibration's."""
    path = Path(os.environ["QUANTLIB_DATA"], "zero-shot", "lambada_openai.jsonl")
    text = "\n".join(pd.read_json(path, lines=True, nrows=100).context)
    tokens = transformers.AutoTokenizer.from_pretrained(compressing.MODEL)(text, verbose=False).input_ids
    return torch.tensor(tokens[: windows * compressing.WINDOW]).view(windows, 1, -1)


@torch.no_grad()
def _measure(model: str, tool: str, budget: float) -> dict[str, Any]:
    """The time is from the loaded model and decoded samples to the quantized model."""
    task = task_for(model, *_CASES[model][0])
    is_text = "window" in task.protocol
    batches = [*compressing.windows("wiki.valid.raw", 32)] if is_text else calibration_batches(task)
    start = time.process_time()
    if tool == "quantlib":
        quantized, bits = _ours(task, batches, budget)
    else:
        quantized, bits = PEERS[tool](copy.deepcopy(task.model).requires_grad_(), batches, budget, FOLDER)
    seconds, start = time.process_time() - start, time.process_time()
    for batch in batches[:4]:
        task.predict(task.model, batch)
    passes = seconds / ((time.process_time() - start) / 4 * len(batches))
    scores = scores_of(task, {tool: quantized})[tool]
    layers = (own for name, own in task.model.named_modules() if name != "lm_head")
    weights = sum(own.weight.numel() for own in layers if isinstance(own, torch.nn.Linear | torch.nn.Conv2d))
    size = megabytes(quantized) if tool == "quantlib" else megabytes(task.model) - weights * (32 - bits) / 8e6
    other = {"other_kl": compressing.kl_between(quantized, task.model, _novels())} if is_text else {}
    sizes = {"bits": bits, "megabytes": size, "n_eval": len(task.splits.evaluation)}
    return {"model": model, "tool": tool, "budget": budget, **sizes, **scores, **other, "s": seconds, "passes": passes}


def _path(model: str, tool: str, budget: float) -> Path:
    return FOLDER / f"{model}-{tool}-{budget:g}.json"


def _record(*case: Any) -> dict[str, Any]:
    if not _path(*case).exists():
        command = [sys.executable, "-m", __name__, *map(str, case)]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return json.loads(_path(*case).read_text())


def run() -> Iterator[dict[str, Any]]:
    for model, (_, tools) in _CASES.items():
        for tool, budgets in tools.items():
            for budget in budgets:
                yield _record(model, tool, budget)


if __name__ == "__main__":
    prepare_process()
    FOLDER.mkdir(parents=True, exist_ok=True)
    case = sys.argv[1], sys.argv[2], float(sys.argv[3])
    write_text(_path(*case), json.dumps(_measure(*case)))
