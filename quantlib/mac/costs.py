"""What a plan costs on the unit, and which of its layers the unit cannot run."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from ..plan import Plan, Site
from ..plan.quantization import name_of
from .operands import Multiplier, multiplier_for
from .unit import DEFAULT_UNIT, Unit

if TYPE_CHECKING:
    import pandas as pd

ENERGIES = Path(__file__).with_name("energy.csv")  # `make publish` writes it


def multiplier_of(site: Site) -> Multiplier:
    if site.input is None or site.weight is None:
        raise ValueError("One of its sides is in FP32, which no multiplier takes.")
    for side in (site.input, site.weight):
        if side.granularity == "group":
            raise ValueError(f"{side.name} has a scale per block, but the unit scales only the finished sum.")
    return multiplier_for(site.input.grid, site.weight.grid)


def cost(plan: Plan, unit: Unit = DEFAULT_UNIT, energies: str | Path = ENERGIES) -> "pd.DataFrame":
    """A row per site that multiplies, with its `macs`, `cycles` and `energy` per sample, or the `problem` that it has.

    `energies` is a file that `make hardware` wrote. The energy is that of the smallest `design` there which has this
    unit and runs every layer, in products of an INT8-only unit. It is NaN if there is none.
    """
    import pandas as pd

    if not plan.total_macs:
        raise ValueError("This plan was made without data, so the sizes of its layers' inputs are unknown.")
    rows = []
    for site in plan.sites:
        if site.address.kind == "activation":
            continue
        try:
            multiplier = multiplier_of(site)
            outcome = (multiplier.name, site.macs / site.reduction * unit.cycles(multiplier, site.reduction), "")
        except ValueError as error:
            outcome = ("", math.nan, str(error))
        rows.append((site.layer, name_of(site.input), name_of(site.weight), site.macs, *outcome))
    columns = ["layer", "input_format", "weight_format", "macs", "multiplier", "cycles", "problem"]
    return _with_energy(pd.DataFrame(rows, columns=columns), pd.read_csv(energies), unit)


def _with_energy(costs: "pd.DataFrame", energies: "pd.DataFrame", unit: Unit) -> "pd.DataFrame":
    sides = ["input_format", "weight_format"]
    for design, own in energies[energies.unit == unit.label].sort_values("area").groupby("design", sort=False):
        energy = (costs.macs * costs.merge(own, "left", sides).energy).where(costs.problem == "")
        if energy.count() == (costs.problem == "").sum() > 0:
            return costs.assign(energy=energy, design=design)
    return costs.assign(energy=math.nan, design="")


def summary(costs: "pd.DataFrame") -> str:
    runnable = costs[costs.problem == ""]
    lines = [
        f"{len(costs)} layers, {costs.macs.sum():,.0f} MACs a sample.",
        f"{len(runnable)} run on the unit: {runnable.macs.sum():,.0f} MACs in {runnable.cycles.sum():,.0f} cycles.",
    ]
    if costs.energy.count():
        lines.append(f"On a unit for {costs.design[0]}, their energy is that of {costs.energy.sum():,.0f} INT8 MACs.")
    return "\n".join([*lines, *(f"{row.layer}: {row.problem}" for row in costs[costs.problem != ""].itertuples())])
