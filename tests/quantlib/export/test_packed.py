"""Plans and packed models on disk."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import quantlib as ql

from ..support import MODELS, cnn, encoder, run

FIXTURES = Path(__file__).parents[2] / "fixtures"
RECIPES = [
    ("all_mixed", {}),
    ("auto", {"scope": ["attention", "extra"]}),
    ("w4a8", {"rounding": "stochastic"}),
    ("hif8_ofmr", {"per_token": True}),
    ("mxfp8", {"smoothing": True}),
    ("mxint8", {}),
    ("mxfp4", {"rounding": "stochastic"}),
    ("nvfp4", {"bias_correction": True}),
]


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize(("recipe", "options"), RECIPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_plans_and_packed_models_give_identical_outputs(make, recipe, options, dtype, tmp_path):
    model, x = make()
    model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
    quantized = ql.quantize(model, [x], recipe, **options)
    ql.plan_of(quantized).save(tmp_path / "plan.json")
    ql.save_quantized(quantized, tmp_path / "model.safetensors")
    plan, loaded = ql.Plan.load(tmp_path / "plan.json"), ql.load_quantized(make()[0], tmp_path / "model.safetensors")
    assert plan == ql.plan_of(quantized) == ql.plan_of(loaded)
    expected = run(quantized, x)
    assert run(ql.apply(model, plan), x).equal(expected)
    assert run(loaded, x).equal(expected)


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp6"])
def test_blocks_of_very_different_sizes_pack(recipe, tmp_path):
    layer, x = nn.Linear(70, 64), torch.randn(3, 70)
    layer.weight.data *= torch.logspace(-9, 0, 64)[:, None]
    quantized = ql.quantize(layer, [x], recipe)
    ql.save_quantized(quantized, tmp_path / "model")
    assert ql.load_quantized(layer, tmp_path / "model").weight.equal(quantized.weight)


def test_a_partly_quantized_parameter_survives(tmp_path):
    model, x = encoder()
    quantized = ql.quantize(model, [x], "int4", exclude="layers.0.self_attn.in_proj[0:16]")
    ql.save_quantized(quantized, tmp_path / "model")
    assert run(ql.load_quantized(encoder()[0], tmp_path / "model"), x).equal(run(quantized, x))


def test_a_packed_model_is_a_quarter_the_size_and_opens_in_a_new_process(tmp_path):
    model, x = nn.Sequential(nn.Linear(512, 512)), torch.randn(8, 512)
    quantized = ql.quantize(model, [x], "e3m4")
    ql.save_quantized(quantized, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 0.26 * 4 * 512 * 512
    codes = safetensors.torch.load_file(tmp_path / "model")["sites.0.codes"]
    assert ql.decode(codes[0], "e3m4", ql.plan_of(quantized).sites[0].weight.scale).equal(quantized[0].weight)
    torch.save((x, run(quantized, x)), tmp_path / "pair")
    script = """
import sys, torch, quantlib as ql
torch.set_num_threads(1)
x, y = torch.load("pair")
assert ql.load_quantized(torch.nn.Sequential(torch.nn.Linear(512, 512)), "model")(x).equal(y)
assert not {"hydra", "timm", "transformers", "mmdet", "quantlib_tasks"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


def test_packing_refuses_what_it_cannot_keep(tmp_path):
    model, x = cnn()
    quantized = ql.quantize(model, [x], "int8")
    ql.save_quantized(quantized, tmp_path / "model")
    with pytest.raises(ValueError, match="another architecture"):
        ql.load_quantized(encoder()[0], tmp_path / "model")
    with pytest.raises(ValueError, match="not quantized"):
        ql.save_quantized(model, tmp_path / "model")
    quantized[7].weight.data += 1e-4
    with pytest.raises(ValueError, match="layer '7' has left its int8 grid"):
        ql.save_quantized(quantized, tmp_path / "model")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:99], "Cannot read the plan"),
        (lambda text: "[]", "Cannot read the plan"),
        (lambda text: text.replace('"quantlib_plan": 2', '"quantlib_plan": 7'), "version 7"),
        (lambda text: text.replace('"format": "int8"', '"format": "int9"'), "int9"),
        (lambda text: text.replace('"scale": ', '"scale": -'), "positive"),
    ],
)
def test_a_damaged_plan_is_refused(damage, message, tmp_path):
    model, x = cnn()
    ql.select(ql.calibrate(model, [x]), "int8").save(path := tmp_path / "plan.json")
    assert json.loads(path.read_text())["folds"] == {"0": "1"}
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=message):
        ql.Plan.load(path)


@pytest.mark.parametrize("writes_that_fit", [0, 1])
def test_a_full_disk_keeps_the_earlier_plan(writes_that_fit, tmp_path, monkeypatch):
    model, x = cnn()
    first, second = (ql.select(ql.calibrate(model, [batch]), "auto") for batch in (x, 2 * x))
    first.save(tmp_path / "plan.json")
    room = iter(range(writes_that_fit))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        second.save(tmp_path / "plan.json")
    assert ql.Plan.load(tmp_path / "plan.json") == first
    assert not list(tmp_path.glob(".*"))


def fixture_model():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 40), nn.Linear(40, 3)]
    return nn.Sequential(*layers).eval()


def test_version_1_files_still_open():
    """These files stand for what users have stored. Never write them again."""
    stored, model = safetensors.torch.load_file(FIXTURES / "float_v1.safetensors"), fixture_model()
    x, expected = stored.pop("input"), stored.pop("output")
    packed = ql.load_quantized(model, FIXTURES / "packed_v1.safetensors")
    model.load_state_dict(stored)
    for quantized in (packed, ql.apply(model, ql.Plan.load(FIXTURES / "plan_v1.json"))):
        torch.testing.assert_close(run(quantized, x), expected)


def test_a_packed_model_has_the_permissions_of_any_new_file(tmp_path):
    ql.save_quantized(ql.quantize(nn.Linear(4, 4), [torch.eye(4)]), tmp_path / "model")
    (tmp_path / "plain").touch()
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "plain").stat().st_mode
