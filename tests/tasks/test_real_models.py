"""Published checkpoints on real data. The expected scores come from separate, plain scripts."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import quantlib as ql
from quantlib_tasks.engine import planning
from quantlib_tasks.engine.experiment import Experiment
from quantlib_tasks.engine.outcomes import outcomes_of
from quantlib_tasks.engine.tasks import build_task
from quantlib_tasks.errors import Unavailable

from ..quantlib.export.test_onnx import LEVELS, run_onnx
from ..quantlib.support import relative_error
from .vision_support import SHARED, configure, needs_real_data

pytestmark = needs_real_data


def task_for(*overrides):
    try:
        return build_task(Experiment.of(configure(f"data.root={SHARED / 'data'}", *overrides)))
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("model", "metric", "expected"), [("mobilenetv2", "top1", 71.5), ("distilbert", "accuracy", 91.06)]
)
def test_fp32_scores(model, metric, expected):
    task = task_for(f"model={model}")
    [outcomes] = outcomes_of(task, [])
    assert task.score(outcomes, np.ones((1, len(outcomes)), int))[metric] == pytest.approx([expected], abs=0.005)


def quantizer_inputs(path, inputs):
    """What ONNX Runtime gives each QuantizeLinear, by the node's scale, and its final output."""
    model = onnx.load(path)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(node.input[0]) for node in nodes)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = LEVELS[0]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = inputs if isinstance(inputs, dict) else {session.get_inputs()[0].name: inputs}
    output, *values = map(torch.from_numpy, session.run(None, {name: x.numpy() for name, x in feed.items()}))
    return {
        float(onnx.numpy_helper.to_array(constants[n.input[1]])): x for n, x in zip(nodes, values, strict=True)
    }, output


@pytest.mark.parametrize(("model", "recipe"), [("resnet18_a1", "nia"), ("distilbert", "int8")])
def test_onnx_runtime_agrees_on_real_models(model, recipe, tmp_path):
    task = task_for(f"model={model}", "calibration.samples=16", "eval.limit=8")
    plan, path = ql.select(planning.calibrate(task), recipe), tmp_path / "model.onnx"
    quantized = ql.apply(task.model, plan)
    ql.export_onnx(quantized, next(iter(planning.CalibrationBatches(task))), path)
    batch = next(task.batches(task.splits.evaluation, [list(range(7))]))
    exact = task.predict(task.model, batch)
    assert relative_error(run_onnx(path, batch), exact) < 1.5 * relative_error(task.predict(quantized, batch), exact)
    # Another order of summation flips a few roundings, and those flip more, until the two differ as much as either
    # does from FP32. So each layer gets ONNX Runtime's input, after checking that it had reached the same one.
    theirs, output = quantizer_inputs(path, batch)
    errors = []

    def compare_and_replace(how, _, args):
        limit, x = how.scale * how.format.max, theirs[how.scale]
        errors.append(relative_error(args[0].clamp(-limit, limit), x.clamp(-limit, limit)))
        return x

    for site in plan.sites:
        quantized.get_submodule(site.layer).register_forward_pre_hook(partial(compare_and_replace, site.input))
    assert relative_error(task.predict(quantized, batch), output) < 1e-5
    assert len(errors) == len(plan.sites) and max(errors) < 1e-5


def test_onnx_runtime_keeps_the_biases_of_an_e5m2_mobilenet(tmp_path):
    task = task_for("model=mobilenetv2", "calibration.samples=16", "eval.limit=16")
    quantized = ql.apply(task.model, ql.select(planning.calibrate(task), "e5m2"))
    batch = next(task.batches(task.splits.evaluation, [list(range(16))]))
    ql.export_onnx(quantized, batch, tmp_path / "model.onnx")
    exact, exported = task.predict(task.model, batch), run_onnx(tmp_path / "model.onnx", batch)
    assert relative_error(exported, exact) < 1.3 * relative_error(task.predict(quantized, batch), exact)
