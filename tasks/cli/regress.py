"""Rerun a small fixed set of models and recipes, and compare scores and layer errors with the committed baselines."""

import argparse
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn

import quantlib as ql
from quantlib.files import write_text

from ..engine import evaluation, planning
from ..engine.experiment import Experiment
from ..engine.tasks import build_task
from ..errors import Unavailable
from ..settings import compose
from ..task import Task
from .process import prepare_process

BASELINES = Path("results/baselines")
_SMALL = ["calibration.rows=128"]
# model: (settings, recipes)
CASES = {
    "resnet18": (
        ["calibration.samples=16", "eval.limit=48"],
        ["int8", "all_mixed", "mixed_fp8_r", "hif8_ofmr", "auto"],
    ),
    "distilbert": (["calibration.samples=32", "eval.limit=64"], ["nia", "limited_mix", "hif8_quantile", "auto"]),
    "gpt2": (["lm.window=128", "lm.samples=2", "lm.limit=4"], ["all_mixed", "hif8_cast"]),
    "detr": (["calibration.samples=1", "eval.limit=4"], ["mixed_fp8_r"]),
    "espnet": (["calibration.samples=1", "eval.limit=1"], ["all_mixed", "auto"]),
}
# Another processor sums in another order. That flips a few roundings, and those flip more, so a quantized model's
# scores are only as repeatable as its noise. A layer's error on float inputs has no such cascade.
_FP32_TOLERANCE = 0.002
_LAYER_TOLERANCE, _REFINED_LAYER_TOLERANCE = 0.05, 0.6
_NOISE_FACTOR = 3.0
_SCORE_POINTS, _PERPLEXITY_SHARE = 15.0, 0.1

Summary = dict[str, dict[str, float]]


class Change(NamedTuple):
    what: str
    before: float | None
    after: float | None
    is_allowed: bool


@torch.no_grad()
def _site_errors(task: Task, plan: ql.Plan, quantized: nn.Module) -> dict[str, float]:
    """Run each of the quantized model's own layers on the float model's input, so that a fault at run time shows."""
    folded = ql.apply(task.model, replace(plan, sites=()))
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def compare_output(name: str, _: nn.Module, args: Any, exact: Tensor) -> None:
        sums[name] += [float(x.double().square().sum()) for x in (quantized.get_submodule(name)(*args) - exact, exact)]

    for site in plan.sites:
        folded.get_submodule(site.layer).register_forward_hook(partial(compare_output, site.layer))
    task.calibrate_on(folded, next(iter(planning.CalibrationBatches(task))))
    return {name: noise / (signal or 1) for name, (noise, signal) in sums.items()}


def _rounded(values: dict[str, float]) -> dict[str, float]:
    return {key: float(f"{value:.5g}") for key, value in values.items()}


def _is_allowed(recipe: str, part: str, key: str, before: float, after: float) -> bool:
    if part == "layers":
        # Compensated rounding cascades within a layer.
        return abs(after - before) <= before * (_REFINED_LAYER_TOLERANCE if recipe == "auto" else _LAYER_TOLERANCE)
    if recipe == "fp32":
        return abs(after - before) <= _FP32_TOLERANCE * abs(before)
    if key in ("kl", "output_error"):
        factor = _NOISE_FACTOR**2 if key == "kl" else _NOISE_FACTOR
        return before / factor <= after <= before * factor
    return abs(after - before) <= (_PERPLEXITY_SHARE * before if key == "perplexity" else _SCORE_POINTS)


def compare(baseline: dict[str, Summary], found: dict[str, Summary]) -> Iterator[Change]:
    """Everything that differs, by more than the tolerance or not."""
    for recipe in baseline | found:
        for part in ("scores", "layers"):
            old, new = (side.get(recipe, {}).get(part, {}) for side in (baseline, found))
            for key in old | new:
                if (before := old.get(key)) != (after := new.get(key)):
                    is_allowed = (
                        before is not None and after is not None and _is_allowed(recipe, part, key, before, after)
                    )
                    yield Change(f"{recipe} {key}", before, after, is_allowed)


def measure(overrides: list[str], recipes: list[str]) -> tuple[str, dict[str, Summary]]:
    """The data's name, and each recipe's summary. It never reads an earlier result."""
    experiment = Experiment.of(compose([*_SMALL, *overrides]))
    task = build_task(experiment)
    plans = {recipe.name: plan for recipe, plan, *_ in planning.plans_for(task, [*map(ql.get_recipe, recipes)])}
    models, found = {name: ql.apply(task.model, plan) for name, plan in plans.items()}, {}
    for name, outcomes in zip(["fp32", *models], evaluation.outcomes_of(task, [*models.values()]), strict=True):
        scores = {
            metric: values[0] for metric, values in task.score(outcomes, np.ones((1, len(outcomes)), int)).items()
        }
        layers = _site_errors(task, plans[name], models[name]) if name in plans else {}
        found[name] = {"scores": _rounded(scores), "layers": _rounded(layers)}
    return experiment.splits.name, found


def _check(model: str, update: bool, *overrides: str) -> bool:
    settings, recipes = CASES[model]
    # Never the hub's data sets, whose outage would put the sample in their place.
    source = [] if os.environ.get("QUANTLIB_DATA") or "data.path" in str(settings) else ["data=sample"]
    data, found = measure([f"model={model}", *settings, *source, *overrides], recipes)
    path = BASELINES / f"{model}-{data.replace('/', '-')}.json"
    if update:
        write_text(path, json.dumps(found, indent=1) + "\n")
        print(f"{model}: wrote {path}")
        # A machine without the data sets checks the models on the embedded sample.
        return True if data == "sample" or data.startswith("own/") else _check(model, update, "data=sample")
    if not path.exists():
        raise Unavailable(f"There is no {path}. `make baseline` writes it.")
    changes = list(compare(json.loads(path.read_text()), found))
    failures = [change for change in changes if not change.is_allowed]
    print(f"{model} on {data}: {len(changes)} values moved, {len(failures)} beyond their tolerance")
    if changes:
        largest = sorted(changes, key=lambda c: (c.is_allowed, -abs((c.after or 0) / (c.before or 1) - 1)))
        lines: list[Any] = [(*change[:3], "" if change.is_allowed else "FAILED") for change in largest]
        print(tabulate(lines[: min(len(failures), 30) + 3], ["", "baseline", "now", ""], floatfmt=".5g"), flush=True)
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(prog="make regress", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES), help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--update", action="store_true", help="write the baselines")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(CASES):
        parser.error(f"no case {unknown.pop()}; choose from {', '.join(CASES)}")
    prepare_process()
    moved, unchecked = [], []
    for model in arguments.models:
        try:
            if not _check(model, arguments.update):
                moved.append(model)
        except Unavailable as error:
            print(f"{model}: not checked. {error}")
            unchecked.append(model)
    if moved:
        sys.exit(f"error: accuracy moved beyond the tolerances for {', '.join(moved)}.")
    if unchecked:
        sys.exit(f"error: {', '.join(unchecked)} could not be checked. No accuracy moved in the others.")


if __name__ == "__main__":
    main()
