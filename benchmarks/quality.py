"""What the shortcuts cost: the sampled search, the ranking of layers, and `auto` against ModelOpt."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

import quantlib as ql
from quantlib.evaluation.outputs import kl_divergence
from quantlib.selection.options import SiteOptions
from quantlib.selection.selecting import streamed_losses
from quantlib_tasks.task import Task

from . import hooks
from .models import runner
from .timing import interleaved
from .workloads import calibration_batches, scores_of, task_for


def sampling() -> Iterator[dict[str, Any]]:
    """How far each layer's chosen pair is above the best of the 25, both measured on all the calibration data."""
    settings = {"resnet18": ["calibration.samples=64"], "mobilenetv2": ["calibration.samples=64"], "distilbert": []}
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
        "resnet18": [],
        "timm/resnet50.tv_in1k": ["timm", "model.name=resnet50.tv_in1k"],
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
    for model in ("resnet18", "mobilenetv2", "distilbert"):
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
