"""Put a fixed set of models through the accuracy gate, and compare each layer's error with the committed baselines."""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import quantlib as ql

from ..engine import planning
from ..engine.experiment import Experiment
from ..engine.results import results_of
from ..engine.tasks import build_task
from ..errors import Unavailable, listed
from ..metrics.scores import judged
from ..reports import baselines, gate
from ..settings import compose
from ..store import Result, Store
from ..task import Task
from .gating import FAILED
from .process import prepare_process


class Case(NamedTuple):
    settings: str
    scored: str  # the recipes that go through the gate
    others: str = ""  # those of which only the layers are checked
    slack: float = 1  # multiplies the tolerances of its layers and of FP32's score


BASELINES = Path("results/baselines")
CASES = {
    "resnet18_a1": Case("calibration.samples=16 eval.limit=1000", "all_mixed auto", "int8 mixed_fp8_r hif8_ofmr"),
    "distilbert": Case("calibration.samples=32", "nia auto", "limited_mix hif8_quantile"),
    "gpt2": Case("lm.window=128 lm.samples=2 lm.limit=16", "hif8_cast", "all_mixed"),
    # torchvision resizes its images with another rounding where AVX2 is off, so its very inputs differ.
    "detr": Case("calibration.samples=1 eval.limit=8", "mixed_fp8_r", slack=4),
    "espnet": Case("calibration.samples=1 eval.limit=6", "all_mixed", "auto"),
}
# Another processor sums in another order. That flips a few roundings, and those flip more, so a quantized model's
# scores are only as repeatable as its noise. A layer's error on float inputs has no such cascade, except under GPTQ.
_MAX_REGRESSION = 1.5
_FP32_TOLERANCE = 0.002
_LAYER_TOLERANCE, _REFINED_LAYER_TOLERANCE = 0.05, 0.6

LayerErrors = dict[str, dict[str, float]]  # by recipe, then by layer


@torch.no_grad()
def _site_errors(task: Task, plan: ql.Plan) -> dict[str, float]:
    """Run each of the quantized model's own layers on the float model's input, so that a fault at run time shows."""
    quantized, folded = ql.apply(task.model, plan), ql.apply(task.model, replace(plan, sites=()))
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def compare_output(name: str, _: nn.Module, args: Any, exact: Tensor) -> None:
        sums[name] += [float(x.double().square().sum()) for x in (quantized.get_submodule(name)(*args) - exact, exact)]

    for site in plan.sites:
        folded.get_submodule(site.layer).register_forward_hook(partial(compare_output, site.layer))
    task.calibrate_on(folded, next(iter(planning.CalibrationBatches(task))))
    return {name: float(f"{noise / (signal or 1):.5g}") for name, (noise, signal) in sums.items()}


def measure(experiment: Experiment, case: Case) -> tuple[dict[str, Result], LayerErrors]:
    """It never reads an earlier result."""
    scored = [*map(ql.get_recipe, ["fp32", *case.scored.split()])]
    with tempfile.TemporaryDirectory() as folder:
        results = {own["format"]: own for own in results_of(experiment, scored, Store(folder)) if own}
    task = build_task(experiment)
    plans = planning.plans_for(task, [*scored[1:], *map(ql.get_recipe, case.others.split())])
    return results, {recipe.name: _site_errors(task, plan) for recipe, plan, *_ in plans}


def _moved_layers(then: LayerErrors, now: LayerErrors, slack: float) -> Iterator[str]:
    for recipe in then | now:
        tolerance = _REFINED_LAYER_TOLERANCE if recipe == "auto" else _LAYER_TOLERANCE
        old, new = then.get(recipe, {}), now.get(recipe, {})
        for layer in old | new:
            before, after = old.get(layer, np.nan), new.get(layer, np.nan)
            if not abs(after - before) <= slack * tolerance * before:
                yield f"{recipe} {layer} ({before:.3g} to {after:.3g})"


def gate_checks(experiment: Experiment, results: dict[str, Result], baseline: baselines.Baseline) -> list[gate.Check]:
    return [*gate.against_baseline(results, baseline, _MAX_REGRESSION, experiment.cfg.gate.max_error_growth)]


def judge(
    experiment: Experiment, results: dict[str, Result], layers: LayerErrors, baseline: baselines.Baseline, slack: float
) -> tuple[bool, str]:
    """Whether nothing moved, and what to print."""
    checks, faults = gate_checks(experiment, results, baseline), []
    if moved := [*_moved_layers(baseline["layer_errors"], layers, slack)]:
        faults.append(f"FAILED: the errors of these layers moved: {listed(moved, 10)}.")
    metric = judged(results["fp32"])
    before, after = (own["fp32"]["scores"][metric]["value"] for own in (baseline["results"], results))
    if abs(after - before) > slack * _FP32_TOLERANCE * abs(before):
        faults.append(f"FAILED: FP32's {metric} moved from {before:.5g} to {after:.5g}.")
    has_passed = not faults and not any(check.has_failed for check in checks)
    return has_passed, "\n".join([gate.as_text(checks), *(faults or ["Each layer's error is within its tolerance."])])


def experiment_for(model: str, *overrides: str) -> Experiment:
    case = CASES[model]
    # Never the hub's data sets, whose outage would put the sample in their place.
    source = [] if os.environ.get("QUANTLIB_DATA") or "data.path" in case.settings else ["data=sample"]
    settings = [f"model={model}", "calibration.rows=128", *case.settings.split(), *source, *overrides]
    return Experiment.of(compose(settings))


def baseline_path(model: str, experiment: Experiment) -> Path:
    return BASELINES / f"{model}-{experiment.splits.name.replace('/', '-')}.json"


def _check(model: str, update: bool, *overrides: str) -> bool:
    case, experiment = CASES[model], experiment_for(model, *overrides)
    data, path = experiment.splits.name, baseline_path(model, experiment)
    if update:
        results, layers = measure(experiment, case)
        baselines.write(path, results, experiment.samples_digest, layer_errors=layers)
        print(f"{model}: wrote {path}")
        # A machine without the data sets checks the models on the embedded sample.
        return data == "sample" or data.startswith("own/") or _check(model, update, "data=sample")
    if not path.exists() or (baseline := baselines.read(path))["samples"] != experiment.samples_digest:
        raise Unavailable(f"{path} is missing, or is from other data. `make baseline` writes it.")
    has_passed, report = judge(experiment, *measure(experiment, case), baseline, case.slack)
    print(f"\n{model} on {data}\n{report}", flush=True)
    return has_passed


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
        print(f"\nAccuracy moved for {', '.join(moved)}.")
        sys.exit(FAILED)
    if unchecked:
        sys.exit(f"error: {', '.join(unchecked)} could not be checked. No accuracy moved in the others.")


if __name__ == "__main__":
    main()
