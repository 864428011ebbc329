"""The best plan within a number of bits, and the smallest one within a loss."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..calibration import Calibration
from ..calibration.batches import limited
from ..interception.precision import without_tf32
from ..plan import Plan
from ..recipes import Recipe
from ..runtime import apply
from .allocating import allocate, least_bits
from .fitting import fitted_plan
from .menus import Analysis, analyse

Judge = Callable[[nn.Module], float]  # how much a quantized model loses against the float one
_RESOLUTION = 0.25  # bits


@torch.inference_mode(False)
@torch.no_grad()
@without_tf32()
def plan_within(calibration: Calibration, recipe: Recipe, batches: Iterable[Any] | None, judge: Judge | None) -> Plan:
    if (model := calibration.model) is None or calibration.watcher is None:
        raise ValueError("bits and max_drop need a calibration on batches.")
    if not (batches := list(limited(() if batches is None else batches, calibration.watcher.feed.samples))):
        raise ValueError("bits and max_drop read the data again: pass batches= to select.")
    key = json.dumps(replace(recipe, bits=0, max_drop=None).describe())
    if key not in calibration.analyses:
        calibration.analyses[key] = analyse(calibration, recipe, batches)
    analysis: Analysis = calibration.analyses[key]
    options = [menu.options for menu in analysis.menus]
    weights, fixed = analysis.totals()

    def plan_at(bits: float) -> Plan:
        chosen = allocate(options, max(bits * weights - fixed, least_bits(options)))
        return replace(fitted_plan(calibration, analysis, chosen, batches), recipe=recipe.describe())

    analysis.check(recipe.bits)
    if recipe.bits is not None:
        return plan_at(recipe.bits)
    assert recipe.max_drop is not None and judge is not None
    least, most = analysis.bits(min), analysis.bits(max)
    return _smallest(plan_at, lambda plan: judge(apply(model, plan)), recipe.max_drop, least, most)


def _smallest(
    plan_at: Callable[[float], Plan], loss_of: Callable[[Plan], float], limit: float, least: float, most: float
) -> Plan:
    """By bisection, so it takes the loss to fall as the bits grow. The plan that it returns has been measured."""
    inner = range(math.floor(least / _RESOLUTION) + 1, math.ceil(most / _RESOLUTION))
    budgets = [*dict.fromkeys([least, *(step * _RESOLUTION for step in inner), most])]
    best, loss = None, math.nan
    while budgets:
        middle = (len(budgets) - 1) // 2
        if (loss := loss_of(plan := plan_at(budgets[middle]))) <= limit:
            best, budgets = plan, budgets[:middle]
        else:
            budgets = budgets[middle + 1 :]
    if best is None:
        raise ValueError(f"No plan is within max_drop={limit}: the largest, at {plan.bits:.3g} bits, loses {loss:.3g}.")
    return best
