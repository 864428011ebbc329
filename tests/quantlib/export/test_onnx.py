from collections import Counter

import onnx
import onnxruntime
import pytest
import timm
import torch
from torch import nn

import quantlib as ql

from ..support import Wrap, cnn, encoder, gpt, relative_error, run, trained

AUTO = {"candidates": ["int8", "uint8", "e4m3fn"]}
LEVELS = [onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL]


def run_onnx(path, inputs, level=LEVELS[1]):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    session = onnxruntime.InferenceSession(path, options)
    inputs = inputs if isinstance(inputs, dict) else {session.get_inputs()[0].name: inputs}
    return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


@pytest.mark.parametrize(
    ("make", "recipe", "options"),
    [(cnn, "nia", {}), (cnn, "auto", AUTO), (encoder, "e4m3", {"scope": "attention"}), (gpt, "auto", AUTO)],
)
def test_onnx_runtime_agrees_with_the_simulation(make, recipe, options, tmp_path):
    if make is gpt:
        pytest.importorskip("transformers", "5", "before version 5, the float GPT-2 does not export either")
    model, x = make()
    quantized = ql.quantize(model, [x], recipe, **options)
    ql.export_onnx(quantized, x, path := tmp_path / "model.onnx")
    onnx.checker.check_model(graph := onnx.load(path), full_check=True)
    weights = Counter(
        tensor.data_type != onnx.TensorProto.FLOAT for tensor in graph.graph.initializer if len(tensor.dims) > 1
    )
    assert weights[True] >= (ql.plan_of(quantized).to_frame().kind != "product").sum()
    # Another batch size and length, and values beyond the calibrated range.
    other = 2 * x[:3] if x.is_floating_point() else x[:3, :5]
    for level in LEVELS:
        assert relative_error(run_onnx(path, other, level), run(quantized, other)) < 1e-4
    assert b"quantlib/" not in path.read_bytes()


def test_int8_stops_at_minus_127(tmp_path):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    quantized = ql.quantize(layer, [torch.tensor([[127.0], [1]])], "int8")
    ql.export_onnx(quantized, x := torch.tensor([[-500.0], [500]]), tmp_path / "model.onnx", signed_weights=True)
    assert run_onnx(tmp_path / "model.onnx", x, LEVELS[0]).flatten().tolist() == pytest.approx([-127, 127])


@pytest.mark.parametrize(
    ("options", "cause"), [({"overrides": {"7": "e3m4"}}, "e3m4"), ({"per_token": True}, "scales per token")]
)
def test_other_plans_name_their_layers_and_a_recipe_that_exports(options, cause, tmp_path):
    model, x = cnn()
    with pytest.raises(ValueError, match=rf"layers: 7 \({cause}\)\. Quantize with target="):
        ql.export_onnx(ql.quantize(model, [x], "int8", **options), x, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("recipe", "options"), [("e5m2", {}), ("int8", {"per_channel": True})])
def test_a_bias_that_int32_cannot_hold_survives_the_optimiser(recipe, options, tmp_path):
    layers = [nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(16, 4), nn.Linear(4, 4)]
    for layer in (layers[0], layers[3]):
        layer.weight.data[0] *= 1e-7
        layer.bias.data += 20
    quantized = ql.quantize(nn.Sequential(*layers), [x := torch.randn(9, 3, 2, 2)], recipe, **options)
    ql.export_onnx(quantized, x, tmp_path / "model.onnx")
    assert relative_error(run_onnx(tmp_path / "model.onnx", x), run(quantized, x)) < 0.01


def fused_operators(path, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def small(name, **options):
    model = timm.create_model(name, num_classes=10, **options).eval()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        trained(norm)
    return model, torch.randn(8, 3, 32, 32)


@pytest.mark.parametrize(
    ("name", "recipe", "sums"), [("resnet10t", "auto", 4), ("resnet10t", "int8", 4), ("mobilenetv2_035", "auto", 10)]
)
def test_every_layer_and_residual_sum_runs_on_integers_as_simulated(name, recipe, sums, tmp_path):
    model, x = small(name)
    quantized = ql.quantize(model, iter([x]), recipe, target="onnx")
    ql.export_onnx(quantized, x, path := tmp_path / "model.onnx")
    operators, plan = fused_operators(path, tmp_path), ql.plan_of(quantized)
    assert (operators["QLinearConv"], operators["QLinearAdd"], operators["QGemm"]) == (len(plan.sites) - 1, sums, 1)
    assert not operators.keys() & {"Conv", "Add", "Relu", "Clip", "MaxPool", "Gemm"}
    # Where a rounding flips, later ones do too. So most samples agree exactly, and the others roughly.
    output, simulated = run_onnx(path, 1.5 * x), run(quantized, 1.5 * x)
    errors = (output - simulated).norm(dim=1) / simulated.norm(dim=1)
    assert errors.min() < 1e-5 and errors.max() < 2 * relative_error(simulated, run(model, 1.5 * x))
    plan.save(tmp_path / "plan.json")
    ql.save_quantized(quantized, tmp_path / "model.safetensors")
    assert run(ql.apply(model, ql.Plan.load(tmp_path / "plan.json")), 1.5 * x).equal(simulated)
    assert run(ql.load_quantized(model, tmp_path / "model.safetensors"), 1.5 * x).equal(simulated)


@pytest.mark.parametrize(
    "use",
    [
        lambda self, y: (self.second(y.relu()), y),
        lambda self, y: (self.second(y.relu()), y.sigmoid()),
        lambda self, y: (self.second(nn.functional.relu6(y)), y.relu()),
    ],
)
def test_an_output_keeps_the_range_that_any_reader_sees(use):
    model = Wrap(lambda self, x: use(self, self.first(x)), first=nn.Conv2d(4, 4, 1), second=nn.Conv2d(4, 4, 1))
    quantized = ql.quantize(model, [x := 10 * torch.randn(8, 4, 8, 8)], "int8", target="onnx")
    assert max(map(relative_error, run(quantized, x), run(model, x))) < 0.05


def test_a_transformer_runs_on_integers_and_needs_no_second_pass(tmp_path):
    model, x = encoder()
    quantized = ql.apply(model, ql.select(ql.calibrate(model, [x]), "auto", target="onnx"))
    ql.export_onnx(quantized, x, path := tmp_path / "model.onnx")
    assert relative_error(run_onnx(path, x), run(quantized, x)) < 1e-4
    operators = fused_operators(path, tmp_path)
    assert operators["MatMulIntegerToFloat"] + operators["QGemm"] >= 5


@pytest.mark.parametrize("reduce_range", [True, False])
def test_the_largest_codes_do_not_overflow_on_this_processor(reduce_range, tmp_path):
    layers = nn.Sequential(
        nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32), nn.Flatten(), nn.Linear(32, 4)
    )
    for parameter in layers.parameters():
        nn.init.ones_(parameter)
    quantized = ql.quantize(layers, [x := torch.ones(2, 32, 5, 5)], "int8", target="onnx", reduce_range=reduce_range)
    ql.export_onnx(quantized, x, tmp_path / "model.onnx")
    assert relative_error(run_onnx(tmp_path / "model.onnx", x), run(layers, x)) < 0.01


def test_a_dead_channel_keeps_its_bias_and_its_layer_fuses(tmp_path):
    layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1))
    layers[0].weight.data[0] *= 1e-9
    quantized = ql.quantize(layers, [x := torch.randn(9, 3, 2, 2)], "auto", target="onnx")
    ql.export_onnx(quantized, x, path := tmp_path / "model.onnx")
    assert fused_operators(path, tmp_path)["QLinearConv"] == 2
    assert relative_error(run_onnx(path, x), run(layers, x)) < 0.05


def test_tensorrt_gets_signed_types_with_zero_points_of_0(tmp_path):
    model, x = cnn()
    quantized = ql.quantize(model, [x], "auto", target="tensorrt")
    ql.export_onnx(quantized, x, path := tmp_path / "model.onnx")
    graph = onnx.load(path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [constants[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(zero_points) == 12 and all(own.dtype == "int8" and not own.any() for own in zero_points)
    assert relative_error(run_onnx(path, 3 * x, LEVELS[0]), run(quantized, 3 * x)) < 1e-4


@pytest.mark.parametrize(
    ("recipe", "options", "cause"),
    [
        ("hif8", {}, "runs none of the formats"),
        ("int8", {"overrides": {"7": "e3m4"}}, "runs none of the formats"),
        ("w8a8", {}, "cannot run per_token"),
        ("int8", {"exact_pixels": True}, "cannot run exact_pixels"),
        ("int8", {"scope": "extra"}, "cannot run scope=extra"),
        ("nia", {"reduce_range": True}, "would change nothing"),
        ("int8", {"target": "tensorrt", "input_zero_point": True}, "cannot run input_zero_point"),
        ("int8", {"target": "onxx"}, "Did you mean onnx"),
    ],
)
def test_an_obstacle_shows_before_any_batch_is_read(recipe, options, cause):
    with pytest.raises(ValueError, match=cause):
        ql.quantize(cnn()[0], map(pytest.fail, ["it read a batch"]), recipe, **{"target": "onnx"} | options)
