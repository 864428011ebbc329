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
