"""What a plan costs on the unit, and which of its layers the unit cannot run."""

import math
from typing import TYPE_CHECKING

from ..plan import Plan, Site
from ..plan.quantization import name_of
from .operands import Multiplier, multiplier_for
from .unit import DEFAULT_UNIT, Unit

if TYPE_CHECKING:
    import pandas as pd


def _multiplier_of(site: Site) -> Multiplier:
    if site.input is None or site.weight is None:
        raise ValueError("One of its sides is in FP32, which no multiplier takes.")
    for side in (site.input, site.weight):
        if side.granularity == "group":
            raise ValueError(f"{side.name} has a scale per block, but the unit scales only the finished sum.")
    return multiplier_for(site.input.format, site.weight.format)


def cost(plan: Plan, unit: Unit = DEFAULT_UNIT) -> "pd.DataFrame":
    """A row per site that multiplies, with its `macs` and `cycles` per sample, or the `problem` that rules it out."""
    import pandas as pd

    if not plan.total_macs:
        raise ValueError("This plan was made without data, so the sizes of its layers' inputs are unknown.")
    rows = []
    for site in plan.sites:
        if site.address.kind == "activation":
            continue
        try:
            multiplier = _multiplier_of(site)
            outcome = (multiplier.name, site.macs / site.reduction * unit.cycles(multiplier, site.reduction), "")
        except ValueError as error:
            outcome = ("", math.nan, str(error))
        rows.append((site.layer, name_of(site.input), name_of(site.weight), site.macs, *outcome))
    columns = ["layer", "input_format", "weight_format", "macs", "multiplier", "cycles", "problem"]
    return pd.DataFrame(rows, columns=columns)


def summary(costs: "pd.DataFrame") -> str:
    runnable = costs[costs.problem == ""]
    lines = [
        f"{len(costs)} layers, {costs.macs.sum():,.0f} MACs a sample.",
        f"{len(runnable)} run on the unit: {runnable.macs.sum():,.0f} MACs in {runnable.cycles.sum():,.0f} cycles.",
    ]
    return "\n".join([*lines, *(f"{row.layer}: {row.problem}" for row in costs[costs.problem != ""].itertuples())])
