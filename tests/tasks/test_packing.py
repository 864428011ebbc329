from types import SimpleNamespace

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib_tasks.evaluation import _float_model_beside
from quantlib_tasks.packing import with_packed_weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Conv2d(3, 192, 1), nn.Conv2d(192, 192, 3, padding=1)
        self.plain = nn.Conv2d(192, 192, 3, stride=2, padding=3, dilation=2)
        self.grouped = nn.Conv2d(192, 384, 3, padding=1, groups=2, bias=False)
        self.reflected = nn.Conv2d(384, 96, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        x = self.shared(self.first(x)) + self.shared.weight.mean()
        return self.reflected(self.grouped(self.plain(x)))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
@torch.no_grad()
def test_packed_weights_give_the_same_bits_at_any_size():
    batches = [torch.randn(shape) for shape in ((4, 3, 9, 9), (2, 3, 17, 12))]
    model = Net()
    usual, packed = ql.quantize(model, batches, "e4m3"), with_packed_weights(ql.quantize(model, batches, "e4m3"))
    for x in batches:
        assert packed(x).equal(usual(x))
    in_use = [name for name, own in packed.named_children() if getattr(own._conv_forward, "packed", None) is not None]
    assert in_use == ["plain", "grouped"]


@torch.no_grad()
def test_the_runners_float_model_changes_layout_and_nothing_else():
    model, x = nn.Sequential(Net(), nn.Conv2d(96, 4, 3), nn.BatchNorm2d(4)).eval(), torch.randn(2, 3, 9, 9)
    task, before = SimpleNamespace(model=model, device=torch.device("cpu")), model(x)
    plan = ql.select(ql.calibrate(model, [x]), "int4")
    assert plan.folds
    faster = _float_model_beside(task, [plan])
    assert faster[1].weight.is_contiguous(memory_format=torch.channels_last)
    assert all(value.equal(faster.state_dict()[name]) for name, value in model.state_dict().items())
    torch.testing.assert_close(faster(x), before)
    assert model(x).equal(before)
