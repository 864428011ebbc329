import torch

import quantlib as ql
from quantlib_tasks.engine.layers import describe_layers


def test_a_layers_histogram_keeps_a_thin_tail_thin():
    layer = torch.nn.Linear(100, 1)
    calibration = ql.calibrate(
        layer, [torch.full((1000, 100), 0.01).index_put_((torch.tensor(0),) * 2, torch.ones(()))]
    )
    histogram = describe_layers(calibration, ql.select(calibration, "int8"))[0]["input_histogram"]
    assert [share for share in histogram if share] == [0.01, 1000]
