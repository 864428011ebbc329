"""The `integer` and `tensor_cores` back ends, against the MAC reference and against float64."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import quantlib as ql
from quantlib.plan import products
from quantlib.runtime import onednn
from quantlib.runtime.applying import sites_of
from quantlib.runtime.integer import IntegerKernels
from quantlib.runtime.tensor_cores import TensorCores

from ..support import Wrap, cnn, encoder, gpt, relative_error, run

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_x86 = pytest.mark.skipif(not onednn.is_available(), reason="oneDNN's integer kernels need an x86 processor")
DEVICES = [pytest.param("cpu", marks=needs_x86), pytest.param("cuda", marks=needs_cuda)]
LAYERS = {
    "linear": (lambda: nn.Linear(72, 24), (3, 5, 72)),
    "one row": (lambda: nn.Linear(71, 5, bias=False), (71,)),
    "conv": (lambda: nn.Conv2d(6, 8, 3, stride=2, padding=(2, 1), dilation=(2, 1)), (2, 6, 9, 8)),
    "unbatched": (lambda: nn.Conv2d(3, 8, 3, padding=1), (3, 9, 8)),
    "depthwise": (lambda: nn.Conv2d(24, 24, 3, padding=1, groups=24), (2, 24, 7, 7)),
    "grouped": (lambda: nn.Conv2d(16, 8, 3, padding=1, groups=2), (2, 16, 7, 7)),
    "1d": (lambda: nn.Conv1d(6, 8, 3, padding=1), (2, 6, 11)),
    "3d": (lambda: nn.Conv3d(6, 8, 3, padding=1), (2, 6, 4, 5, 3)),
}


@pytest.fixture
def no_simulation(monkeypatch):
    """Makes a back end that falls back on the simulation fail."""

    def refuse(*_, **__):
        raise AssertionError("it simulated")

    def forbid():
        for method in ("run_layer", "run_call"):
            monkeypatch.setattr(f"quantlib.runtime.simulate.Simulation.{method}", refuse)

    return forbid


def in_float64(quantized, x):
    """One layer, with its input rounded in float32 as every back end has it."""
    site, layer = ql.plan_of(quantized).sites[0], copy.deepcopy(quantized).double()
    rounded = site.round_input(x, 1 - layer.weight.ndim).double()
    return type(layer).forward(layer, rounded).detach()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["int8", "uint8"])
@pytest.mark.parametrize("is_signed", [False, True])
def test_the_largest_codes_give_the_sums_of_the_mac_reference(format, is_signed, device):
    layer = nn.Linear(2048 if format == "int8" else 512, 16, bias=False)
    layer.weight.data = torch.ones_like(layer.weight).where(torch.rand_like(layer.weight) < 0.9, layer.weight)
    x = 1 - torch.rand(40, layer.in_features) / 50
    x[::2] *= -1 if is_signed else 1
    quantized = ql.quantize(layer, [x], format, weight_candidates="int8", backend="integer")
    site = ql.plan_of(quantized).sites[0]
    codes = ql.encode(x, site.input.format, site.input.scale), ql.encode(layer.weight.data, "int8", site.weight.scale).T
    expected = ql.mac.matmul(*codes, site.input.format, "int8", a_scale=site.input.scale, b_scale=site.weight.scale)
    assert run(quantized.to(device), x.to(device)).cpu().equal(expected)
    assert quantized(x.to(device)).cpu().equal(expected)  # with gradients


@needs_x86
def test_a_processor_without_vnni_gives_the_same_sums():
    tests = [
        f"{__file__}::{test.__name__}"
        for test in (test_the_largest_codes_give_the_sums_of_the_mac_reference, test_each_layer)
    ]
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-k", "cpu and int8", *tests]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("int8", {}),
        ("int8", {"input_zero_point": True, "per_channel": True}),
        ("int8", {"smoothing": True, "compensation": True, "bias_correction": True}),
        ("int4", {"weight_zero_point": True, "per_channel": True}),
        ("w8a8", {}),
        *((name, {}) for name in ("e2m5", "e2m5_nosub", "e2m3fn", "e2m1fn", "e3m0fn", "int2")),
    ],
)
def test_each_layer(kind, recipe, options, device, no_simulation):
    make, shape = LAYERS[kind]
    x = torch.randn(shape) ** 3 + 1
    quantized = ql.quantize(make(), [x], recipe, backend="integer", **options)
    expected = [in_float64(quantized, own) for own in (1.5 * x, x.relu())]
    no_simulation()
    for own, theirs in zip((1.5 * x, x.relu()), expected, strict=True):
        output = run(quantized.to(device), own.to(device))
        assert output.shape == theirs.shape and output.is_contiguous()
        assert relative_error(output.cpu(), theirs) < 1e-6


@needs_cuda
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("recipe", ["e4m3fn", "e5m2", "e3m4", "hif8", "fp8"])
def test_tensor_cores_lose_nothing_of_an_8_bit_float(kind, recipe, no_simulation):
    make, shape = LAYERS[kind]
    x = torch.randn(shape) ** 3
    quantized = ql.quantize(make(), [x], recipe, backend="tensor_cores")
    expected = in_float64(quantized, x)
    no_simulation()
    assert relative_error(run(quantized.cuda(), x.cuda()).cpu(), expected) < 1e-6


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("recipe", ["hif8", "fp8", "int8", "e2m5"])
def test_the_gpu_path_with_the_cpu_standing_in_for_its_two_operators(kind, recipe, no_simulation, monkeypatch):
    def convolve(x, weight, padding, stride, dilation, groups, *_):
        return torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)

    make, shape = LAYERS[kind]
    quantized = ql.quantize(make(), [x := torch.randn(shape) ** 3], recipe)
    expected = in_float64(quantized, x)
    no_simulation()
    monkeypatch.setattr(torch, "cudnn_convolution", convolve)
    monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype))
    for backend in (TensorCores, IntegerKernels):
        monkeypatch.setattr(backend, "has_kernels", lambda *_: True)
        monkeypatch.setattr(backend, "product", TensorCores.product)
    assert relative_error(run(quantized, x), expected) < 1e-6


@pytest.mark.parametrize("device", DEVICES)
def test_exact_pixels_keep_their_zero_padding(device, no_simulation):
    model, x = cnn()
    quantized = ql.quantize(model[0], [x], "auto", candidates=["int8", "uint8"], backend="integer")
    assert ql.plan_of(quantized).sites[0].offset is not None
    expected = in_float64(quantized, x)
    no_simulation()
    assert relative_error(run(quantized.to(device), x.to(device)).cpu(), expected) < 1e-6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [encoder, gpt])
def test_layers_that_are_called_as_functions_or_stored_transposed(make, device, no_simulation):
    model, x = make()
    plan = ql.select(ql.calibrate(model, [x]), "int8")
    expected = run(ql.apply(model, plan, backend="simulate"), x)
    no_simulation()
    assert relative_error(run(ql.apply(model, plan).to(device), x.to(device)).cpu(), expected) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ["int8", "e2m5", "uint8", "w8a8"])
def test_nan_reaches_its_own_row_and_inf_saturates(recipe, device):
    x = torch.rand(4, 16)
    plan = ql.select(ql.calibrate(layer := nn.Linear(16, 8), [x]), recipe)
    x[1, 2], x[2, 3] = torch.nan, torch.inf
    output = run(ql.apply(layer, plan).to(device), x.to(device)).cpu()
    torch.testing.assert_close(output, run(ql.apply(layer, plan, backend="simulate"), x), equal_nan=True)
    assert output.isnan().all(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["linear", "conv"])
@pytest.mark.parametrize("recipe", ["int8", "e4m3fn"])
def test_any_change_to_one_weight_is_seen(kind, recipe, device):
    make, shape = LAYERS[kind]
    quantized = ql.quantize(make(), [x := torch.randn(shape)], recipe).to(device)
    for value in (0.0, 0.123456, 0.0):  # on the grid, off it, and on it again
        run(quantized, x.to(device))
        quantized.weight.data.view(-1)[5] = value
        quantized.bias.data[0] += 1
        expected = in_float64(copy.deepcopy(quantized).cpu(), x)
        for twin in (quantized, pickle.loads(pickle.dumps(quantized))):
            assert relative_error(run(twin, x.to(device)).cpu(), expected) < 1e-6


@pytest.mark.parametrize("share", [lambda weight: weight.detach().numpy(), lambda weight: weight.data.share_memory_()])
def test_a_change_through_memory_that_is_shared_is_seen(share):
    quantized = ql.quantize(nn.Linear(16, 8, bias=False), [x := torch.randn(4, 16)], "int8")
    values = share(quantized.weight)
    before = run(quantized, x)
    values *= -1
    assert run(quantized, x).equal(-before)


def test_a_change_is_seen_by_each_site_that_shares_the_parameter():
    model, x = encoder()
    plan = ql.select(ql.calibrate(model, [x]), "int8")
    twins = [ql.apply(model, plan, backend=backend) for backend in (None, "simulate")]
    for twin in twins:
        run(twin, x)
        twin.layers[0].self_attn.in_proj_weight.data[-3:] = 0
    assert relative_error(*(run(twin, x) for twin in twins)) < 1e-5


def test_gradients_are_the_simulations():
    plan = ql.select(ql.calibrate(layer := nn.Linear(16, 8), [x := torch.randn(4, 16)]), "int8")
    gradients = []
    for backend in ("integer", "simulate"):
        quantized, own = ql.apply(layer, plan, backend=backend), x.clone().requires_grad_()
        gradients.append(torch.autograd.grad(quantized(own).relu_().sum(), [own, *quantized.parameters()]))
    torch.testing.assert_close(*gradients)


def test_the_default_takes_the_first_back_end_that_can_run_each_site():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    quantized = ql.quantize(model, [x := torch.randn(4, 32)], "int8", overrides={"1": "hif8", "2": "mxint8"})
    assert [type(own).__name__ for own in sites_of(quantized).values()] == [
        "IntegerKernels",
        "TensorCores",
        "Simulation",
    ]
    with pytest.raises(ValueError, match="The integer back end cannot run layer '1'"):
        ql.apply(model, ql.plan_of(quantized), backend="integer")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        run(quantized, x[:, :16])


@pytest.mark.parametrize("make", [encoder, gpt])
def test_onednn_stands_in_for_float_linear_layers(make, monkeypatch):
    model, x = make()
    x = x.repeat(30, *[1] * (x.ndim - 1))
    plan = ql.select(ql.calibrate(model, [x]), "e4m3fn", weight_candidates="int8", candidates=[])
    expected = run(ql.apply(model, plan), x)
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", True)
    with torch.profiler.profile() as profile:
        output = run(ql.apply(model, plan), x)
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == len(plan.sites)
    assert relative_error(output, expected) < 1e-5
    layer = Wrap(lambda self, x: functional.linear(x, self.weight), weight=nn.Parameter(torch.randn(4, 8)))
    assert ql.quantize(layer, [torch.randn(3, 8)], "e4m3fn")(torch.randn(3, 8)).grad_fn is not None
