"""Unless `inplace`, neither the float model nor the quantized one ever changes the other."""

import gc
import weakref

import pytest
import torch
from torch import nn

import quantlib as ql

from ..support import MODELS, Wrap, cnn, needs_compile, relative_error, run


@pytest.mark.parametrize("make", MODELS)
def test_writing_to_either_model_leaves_the_other(make):
    model, x = make()
    quantized = ql.quantize(model, [x], "int8", exclude=list(ql.calibrate(model, [x]).sites)[-1])
    for changed, other in ((model, quantized), (ql.quantize(model, [x], "int8"), model)):
        before = run(other, x)
        changed.load_state_dict({name: 2 * value for name, value in changed.state_dict().items()})
        assert run(other, x).equal(before)


def test_calibration_leaves_a_model_that_writes_to_itself():
    def halve_once(self, x):
        if not self.calls:
            self.layer.weight.data /= 2
        self.calls.append(x)
        self.total += x.sum()
        return self.layer(x)

    model = Wrap(halve_once, layer=nn.Linear(4, 4), calls=[], total=torch.zeros(()))
    weight, x = model.layer.weight.detach().clone(), torch.randn(16, 4)
    quantized = ql.quantize(model, [x], "int8")
    output = run(quantized, x)
    assert model.layer.weight.equal(weight) and not model.calls and model.total == 0
    assert relative_error(output, run(model, x)) < 0.03


def test_a_hook_that_closes_over_the_model_follows_the_copy():
    def through_the_hook(self, x):
        self.first(x)
        return self.second(self.kept.pop())

    model, x = Wrap(through_the_hook, first=nn.Linear(4, 4), second=nn.Linear(4, 4), kept=[]), torch.randn(16, 4)
    model.first.register_forward_hook(lambda _, __, output: model.kept.append(output))
    assert 0 < relative_error(run(ql.quantize(model, [x], "int8"), x), run(model, x)) < 0.03
    assert not model.kept


@pytest.mark.parametrize("make", MODELS)
def test_a_deleted_model_frees_its_weights_without_the_collector(make):
    model, x = make()
    run(quantized := ql.quantize(model, [x], "auto"), x)
    weights = [weakref.ref(parameter) for parameter in quantized.parameters()]
    gc.disable()
    try:
        del quantized
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@needs_compile
@pytest.mark.parametrize("make", MODELS)
def test_a_quantized_model_compiles(make):
    torch.compiler.reset()
    model, x = make()
    quantized = ql.quantize(model, [x], "int8")
    assert relative_error(run(torch.compile(quantized, backend="eager"), x), run(quantized, x)) < 1e-3


def test_an_output_can_be_resized():
    model, x = cnn()
    assert run(ql.quantize(model, [x], "int8"), x).resize_(1000).shape == (1000,)
