import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.mac.__main__ import main


def test_cycles_and_layers_that_cannot_run(tmp_path, capsys):
    model = nn.Sequential(nn.Linear(40, 8), nn.Linear(8, 40), nn.Linear(40, 2), nn.Linear(2, 3))
    overrides = {"1": "e3m4", "2": "hif8", "3": {"weight_candidates": "e4m3"}}
    plan = ql.select(ql.calibrate(model, [torch.randn(4, 5, 40)]), "int8", overrides=overrides)
    costs = ql.mac.cost(plan)
    assert list(costs.macs) == [1600, 1600, 400, 30]
    assert list(costs.multiplier) == ["INT9", "FP11", "FP19", ""]
    # Two lanes of 16 take 40 products in 2 cycles; FP19's single lane takes 3.
    assert list(costs.cycles[:3]) == [5 * 8 * 2, 5 * 40 * 1, 5 * 2 * 3]
    plan.save(tmp_path / "plan.json")
    main(["cost", str(tmp_path / "plan.json")])
    output = capsys.readouterr().out
    assert "3,600 MACs in 310 cycles" in output and "3: The unit cannot multiply INT by FP" in output


def test_a_plan_made_without_data_has_no_cost():
    with pytest.raises(ValueError, match="without data"):
        ql.mac.cost(ql.plan_of(ql.quantize(nn.Linear(2, 2), None, "hif8_cast")))


def test_energy_is_that_of_the_smallest_design_that_runs_the_plan(tmp_path):
    model, unit = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1)), ql.mac.Unit(summation="aligned")
    rows = [("both", 9, "int8", 1.5), ("both", 9, "e4m3", 2), ("int8", 1, "int8", 1)]
    lines = [f'{design},"{unit.label}",{area},{own},{own},{energy}' for design, area, own, energy in rows]
    (path := tmp_path / "energy.csv").write_text(
        "\n".join(["design,unit,area,input_format,weight_format,energy", *lines])
    )
    calibration = ql.calibrate(model, [torch.randn(3, 4)])
    plain, mixed = (ql.select(calibration, "int8", overrides=own) for own in ({}, {"1": "e4m3"}))
    assert list(ql.mac.cost(plain, unit, path).energy) == [8, 2]
    assert list(ql.mac.cost(mixed, unit, path).energy) == [12, 4]
    assert ql.mac.cost(mixed, ql.mac.Unit(), path).energy.isna().all()
