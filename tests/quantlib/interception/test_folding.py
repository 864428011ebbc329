import pytest
import timm
import torch
import torchvision
from torch import nn
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import quantlib as ql
from quantlib.interception.copying import independent_copy
from quantlib.interception.folding import fold

from ..support import Wrap, relative_error, run, trained


def folds_of(model, x):
    """The folds that calibration finds, after checking that they keep the float output."""
    folds, folded = ql.calibrate(model.eval(), [x]).folds, independent_copy(model)
    fold(folded, folds)
    torch.testing.assert_close(run(folded, x), run(model, x), atol=1e-4, rtol=1e-4)
    return folds


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d,
        nn.SyncBatchNorm,
        timm.layers.BatchNormAct2d,
        DetrFrozenBatchNorm2d,
        torchvision.ops.FrozenBatchNorm2d,
        lambda n: nn.BatchNorm2d(n, eps=0.1, affine=False),
    ],
)
@pytest.mark.parametrize("convolution", [nn.Conv2d, nn.ConvTranspose2d])
def test_norms_fold(norm, convolution):
    model = nn.Sequential(convolution(4, 6, 3, groups=2), trained(norm(6)))
    assert folds_of(model, torch.randn(3, 4, 6, 6)) == {"0": "1"}


def kept(self, x):
    self.features = self.conv(x)
    return self.norm(self.features)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.norm(y := self.conv(x)) + y,
        lambda self, x: (self.norm(y := self.conv(x)), y),
        lambda self, x: self.norm(y := self.conv(x)) + self.other(y),
        lambda self, x: self.norm(self.conv(x)) + self.other(self.conv(2 * x)),
        lambda self, x: self.norm(self.conv(x)) + self.norm(x),
        lambda self, x: self.norm(self.conv(x)) + self.conv(x),
        lambda self, x: self.norm(self.conv(x).relu_()),
        lambda self, x: self.norm(self.conv(x)) * self.conv.weight.sum(),
        lambda self, x: self.norm(self.conv(x)) * self.norm.weight.sum(),
        kept,
    ],
)
def test_what_cannot_be_folded_stays(function):
    norms = {name: trained(nn.BatchNorm2d(4)) for name in ("norm", "other")}
    assert folds_of(Wrap(function, conv=nn.Conv2d(4, 4, 1), **norms), torch.randn(3, 4, 5, 5)) == {}


@pytest.mark.parametrize(
    "norm", [trained(Doubling(4)), nn.BatchNorm2d(4, track_running_stats=False), nn.GroupNorm(2, 4)]
)
def test_other_norms_stay(norm):
    assert folds_of(nn.Sequential(nn.Conv2d(4, 4, 1), norm), torch.randn(3, 4, 5, 5)) == {}


def test_a_pair_that_runs_twice_folds():
    block = nn.Sequential(nn.Conv1d(4, 4, 1), trained(nn.BatchNorm1d(4)))
    assert folds_of(Wrap(lambda self, x: self.block(self.block(x)), block=block), torch.randn(3, 4, 5)) == {
        "block.0": "block.1"
    }


@pytest.mark.parametrize("shape", [lambda y: (len(y), -1), lambda y: (len(y) * 4, -1)])
@pytest.mark.parametrize("calibration_size", [1, 3])
def test_a_view_inside_the_model_keeps_working(shape, calibration_size):
    model = Wrap(lambda self, x: (y := self.conv(x)).view(shape(y)), conv=nn.Conv2d(3, 4, 3))
    x = torch.randn(3, 3, 6, 6)
    assert relative_error(run(ql.quantize(model, x.split(calibration_size), "int8"), x), run(model, x)) < 0.03


def test_channels_last_stays_inside_the_model():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3)), torch.randn(2, 3, 6, 6)
    quantized = ql.quantize(model, [x], "int8")
    assert ql.plan_of(quantized).channels_last
    assert run(quantized, x).is_contiguous()


@pytest.mark.parametrize("shape", [(2, 3, 101, 333), (1, 3, 2, 50_000)])
def test_a_large_output_changes_layout_whole(shape):
    x = torch.randn(shape)
    quantized = ql.quantize(nn.Sequential(nn.Conv2d(3, 5, 1)), [x], "int8")
    assert run(quantized, x).is_contiguous()
    assert run(quantized, x).equal(run(quantized[0], x))


def test_a_norm_with_a_hook_stays():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), trained(nn.BatchNorm2d(4)))
    model[1].register_forward_hook(lambda _, __, output: 2 * output)
    assert folds_of(model, torch.randn(3, 4, 5, 5)) == {}


def test_a_later_batch_can_rule_a_fold_out():
    def sometimes(self, x, is_normed):
        return self.norm(self.conv(x)) if is_normed else self.conv(x)

    model, x = Wrap(sometimes, conv=nn.Conv2d(3, 4, 1), norm=trained(nn.BatchNorm2d(4))).eval(), torch.randn(4, 3, 5, 5)
    assert not ql.calibrate(model, [(x, True), (x, False)]).folds
    with pytest.raises(ValueError, match="ran one without the other"):
        ql.quantize(model, [(x, True)])(x, False)


def test_running_out_of_memory_never_drops_a_fold(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "addcmul", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        ql.calibrate(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)), [torch.randn(2, 3, 4, 4)])


def test_a_hook_may_call_another_models_folded_layer():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval(), torch.randn(2, 3, 4, 4)
    first, second = (ql.quantize(model, [x], recipe) for recipe in ("int8", "nia"))
    first[0].register_forward_hook(lambda _, inputs, __: second[0](*inputs))
    assert first(x).equal(second(x))
