"""What the shortcuts cost: the sampled search against the exhaustive one, and `auto` against ModelOpt."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import quantlib as ql
from quantlib.selection.options import SiteOptions
from quantlib.selection.selecting import streamed_losses

from . import hooks
from .models import runner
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
