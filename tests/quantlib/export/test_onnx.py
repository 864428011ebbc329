from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import quantlib as ql

from ..support import cnn, encoder, gpt, relative_error, run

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
    with pytest.raises(ValueError, match=rf"layers: 7 \({cause}\)\. The recipes int8 and nia"):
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
