"""What each part is worth: the sampled search, the ranking of layers, a budget's steps, and `auto` beside ModelOpt."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from torch import Tensor, nn

import quantlib as ql
from quantlib.evaluation.outputs import kl_divergence
from quantlib.selection import refinements
from quantlib.selection.options import SiteOptions
from quantlib.selection.selecting import streamed_losses
from quantlib_tasks.task import Task

from . import hooks
from .models import runner
from .timing import interleaved
from .workloads import calibration_batches, scores_of, task_for


def sampling() -> Iterator[dict[str, Any]]:
    """How far each layer's chosen pair is above the best of the 25, both measured on all the calibration data."""
    settings = {"resnet18_a1": ["calibration.samples=64"], "mobilenetv2": ["calibration.samples=64"], "distilbert": []}
    for model, own in {**settings, "gpt2": ["lm.samples=4"]}.items():
        task = task_for(model, "eval.limit=1", *own)
        batches = calibration_batches(task)
        calibration = ql.calibrate(task.model, batches, forward=task.calibrate_on)
        options = {layer: SiteOptions(seen, ql.get_recipe("all_mixed")) for layer, seen in calibration.sites.items()}
        losses, excess = streamed_losses(calibration, list(options.values()), batches), []
        for site in ql.select(calibration, "all_mixed").sites:
            assert site.input and site.weight
            chosen = [(a.format, b.format) for a, b in options[site.layer].pairs].index(
                (site.input.format, site.weight.format)
            )
            excess.append(100 * float(losses[site.layer][chosen] / losses[site.layer].min() - 1))
        yield {
            "model": model,
            "samples": calibration.samples,
            "same pair": f"{excess.count(0)} of {len(excess)}",
            "mean excess, % (at most 1)": np.mean(excess),
            "worst, % (at most 10)": max(excess),
            "met": np.mean(excess) <= 1 and max(excess) <= 10,
        }


def sensitivity() -> Iterator[dict[str, Any]]:
    """Against each layer quantized alone. Of these checkpoints, only ResNet-18's was used in development."""
    models = {
        "resnet18_a1": [],
        "resnet50": [],
        "efficientnet_b3": [],
        "dslim/bert-base-NER": ["hf", "model.name=dslim/bert-base-NER"],
        "distilbert/distilgpt2": ["hf", "model.name=distilbert/distilgpt2", "lm.window=128", "lm.samples=2"],
    }
    for name, settings in models.items():
        task = task_for(*settings or [name], "calibration.samples=16", "eval.limit=1")
        batches = calibration_batches(task)
        plan = ql.select(ql.calibrate(task.model, batches, forward=task.calibrate_on), "int8")
        rank = partial(ql.sensitivity, task.model, plan, batches, forward=task.calibrate_on)
        seconds = interleaved({"pass": partial(runner(task, batches), task.model), "rank": rank}, 1)
        alone = (ql.apply(task.model, replace(plan, sites=(site,))) for site in plan.sites)
        exact = [_logits(task, task.model, batch) for batch in batches]
        truth = pd.Series([_kl(task, model, batches, exact) for model in alone], plan.to_frame().layer)
        held = truth[rank().layer[:3]].sum() / truth.nlargest(3).sum()
        sizes = {"model": name, "layers": len(truth), "samples": plan.samples}
        yield sizes | {"held (at least 0.85)": held, "passes": seconds["rank"] / seconds["pass"], "met": held >= 0.85}


def _logits(task: Task, model: nn.Module, batch: Any) -> Tensor:
    output = task.predict(model, batch)
    logits = getattr(output, "logits", output)
    return logits[batch["attention_mask"] > 0] if isinstance(batch, dict) and logits.ndim == 3 else logits


def _kl(task: Task, model: nn.Module, batches: list[Any], exact: list[Tensor]) -> float:
    pairs = zip(batches, exact, strict=True)
    return sum(float(kl_divergence(_logits(task, model, batch), own).sum()) for batch, own in pairs)


def modelopt() -> Iterator[dict[str, Any]]:
    """KL from FP32, with both tools held to one format and given the same 64 samples."""
    for model in ("resnet18_a1", "mobilenetv2", "distilbert"):
        task = task_for(model, "calibration.samples=64", "eval.limit=200")
        batches = calibration_batches(task)
        calibration = ql.calibrate(task.model, batches, forward=task.calibrate_on)
        for name in ("int8", "e4m3fn"):
            ours = ql.apply(task.model, ql.select(calibration, "auto", candidates=name))
            scores = scores_of(
                task, {"auto": ours, "ModelOpt": hooks.with_modelopt(task.model, runner(task, batches), name)}
            )
            kl = {tool: own["kl"] for tool, own in scores.items()}
            yield {"model": model, "format": name, **kl, "ModelOpt over auto": kl["ModelOpt"] / kl["auto"]}


def ingredients() -> Iterator[dict[str, Any]]:
    """KL at 4.1 bits with one step of a budget's plan left out, on models that played no part in its development."""
    without: dict[str, tuple[dict[str, Any], Any]] = {
        "everything": ({}, nullcontext()),
        "no mixing of widths": ({"weight_candidates": "int4", "group_size": 1 << 20}, nullcontext()),
        "no refit": ({}, patch("quantlib.budget.fitting._Regression.correction", return_value=0)),
        "no residual sums": ({}, patch("quantlib.budget.streams.SUMS", ())),
        "no searched scales": ({}, patch.multiple(refinements, _GROUP_RATIOS=(1,), _BLOCK_RATIOS=(1,))),
        "no GPTQ or refit": ({"compensation": False}, nullcontext()),
    }
    models = {
        "efficientnet_b0": ["timm", "model.name=efficientnet_b0.ra_in1k", "calibration.samples=32", "eval.limit=200"],
        "distilgpt2": ["hf", "model.name=distilbert/distilgpt2", "lm.window=256", "lm.samples=8", "lm.limit=8"],
    }
    for name, settings in models.items():
        task = task_for(*settings)
        batches, plans = calibration_batches(task), {}
        calibration = ql.calibrate(task.model, batches, forward=task.calibrate_on, hessians=True)
        for label, (options, change) in without.items():
            with change:
                plans[label] = ql.select(calibration, "auto", batches=batches, bits=4.1, **options)
        scores = scores_of(task, {label: ql.apply(task.model, plan) for label, plan in plans.items()})
        yield {"model": name, **{label: own["kl"] for label, own in scores.items()}}
