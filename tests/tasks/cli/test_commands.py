import json
import subprocess
import sys
import tomllib
from pathlib import Path

import onnx
import pytest
import torch
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

import quantlib as ql
from quantlib.recipes import OPTIONS, RECIPES
from quantlib_conf.format import FORMAT_OPTIONS
from quantlib_tasks import settings
from quantlib_tasks.cli import commands

from ..runner_support import quantlib_run, refusal, scores, value


def test_every_choice_composes():
    with initialize_config_module("quantlib_conf"):
        for model in settings.options_of("model"):
            own = {"custom": ["model._target_=a.b"], "timm": ["model.name=a"], "hf": ["model.name=a"]}.get(model, [])
            settings.check(compose("config", [f"model={model}", *own]))
        for name in RECIPES:
            assert settings.recipe_from(compose("config", [f"format={name}"])) == RECIPES[name]
        for table in settings.options_of("table"):
            cfg = compose("config", [f"table={table}"])
            assert len(commands.checked_rows(cfg)) == len(cfg.table.models) * len(cfg.table.get("glue_tasks", [0]))
            recipes = [settings.recipe_from(cfg, column) for column in settings.plain(cfg.table.columns).values()]
            assert len({repr(recipe) for recipe in recipes}) == len(recipes)
        assert set(compose("config").format) == set(OPTIONS) - {"seed"}


def test_a_run_prints_and_stores_its_result(colours, capsys):
    quantlib_run(*colours, "format=int4", "calibration.samples=5")
    frame = scores()
    assert {"model", "task", "format", "data", "metric", "value", "n_eval"} <= set(frame.columns)
    assert (value("fp32", "top1"), value("fp32", "agreement"), value("fp32", "kl")) == (100, 100, 0)
    assert value("int4", "kl") > 0
    assert set(frame.n_eval) == {13} and set(frame[frame.format == "int4"].n_calibration) == {5}
    assert "top1" in capsys.readouterr().out
    assert ql.Plan.load(next(Path("outputs/plans").glob("*.json"))).sites[0].input.name == "int4"


def test_a_sweep_collects_every_result_in_one_file(colours):
    quantlib_run("-m", *colours, "format=int8,nia,hif8_quantile")
    assert set(scores().format) == {"fp32", "int8", "nia", "hif8_quantile"}


def test_recipe_options_come_from_the_command_line(colours):
    quantlib_run(
        *colours, "format=int8", "format.input_scale=percentile", "format.overrides={0:{weight_candidates:e5m2}}"
    )
    plan = ql.Plan.load(next(Path("outputs/plans").glob("*.json")))
    assert (plan.recipe["input_scale"], plan.sites[0].weight.name) == ("percentile", "e5m2")
    assert json.loads(scores().options.iloc[-1])["input_scale"] == "percentile"


def test_the_exhaustive_search_reads_the_data_again(colours):
    quantlib_run(*colours, "search=exhaustive")
    quantlib_run(*colours, "output=sampled")
    assert value("all_mixed", "kl") == value("all_mixed", "kl", "sampled") > 0


def test_workers_and_batch_size_do_not_change_the_numbers(colours):
    for output, extra in (("a", ["workers=0"]), ("b", ["workers=2"]), ("c", ["eval.batch_size=3"])):
        quantlib_run(*colours, f"output={output}", *extra)
    assert list(scores("a").value) == list(scores("b").value)
    assert list(scores("a").value) == pytest.approx(list(scores("c").value), rel=1e-2, abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=resnet81"], "Did you mean resnet18"),
        (["format=allmixed"], "Did you mean all_mixed"),
        (["eval.limt=3"], "Did you mean eval.limit"),
        (["table=table2", "table.models=[resnet81]"], "Did you mean resnet18"),
        (["model=bert", "glue.task=mrcp"], "Did you mean mrpc"),
        (["format.input_scale=minimax"], "Did you mean minmax"),
        (["data.root=photo"], "Did you mean photos"),
        (["data.root=photos"], "No data at photos/imagenet/val"),
        (["model.checkpoint=net.safetensor"], "Did you mean net.safetensors"),
        (["eval.limit=0"], "eval.limit must be a whole number"),
        (["model=timm"], "needs model.name"),
        (["model=timm", "model.name=resnet1234"], "Unknown timm model"),
        (
            ["model=custom", "model._target_=nowhere.build", "model.checkpoint=net.safetensors"],
            "no module named 'nowhere'",
        ),
        (["table=table2", "format=int8"], "its own formats"),
        (["table=table1", "model=resnet18"], "table1 has no columns"),
        (["device=gpu"], "Unknown device"),
        (["export=tflite"], "Unknown export"),
        (["formats=[int8,atuo]"], "Did you mean auto"),
        (["formats=[int8]", "format=nia"], "Leave out format="),
        (["formats=[int8,nia]", "export=onnx"], "needs one format"),
        (["format=hif8", "export=onnx"], "runs none of the formats"),
        (["format=int8", "export=onnx", "dtype=bfloat16"], "needs dtype=float32"),
        (["gate.update=true"], "needs gate.baseline"),
        (["gate.max_drop=-1"], "a number from 0 up"),
        (["table=table2", "gate.max_drop=1"], "not with a table"),
    ],
)
def test_a_mistake_gets_one_line_before_any_download(arguments, message, colours, monkeypatch):
    monkeypatch.setattr("quantlib_tasks.models.hub.snapshot", lambda *_, **__: pytest.fail("it began a download"))
    assert message in refusal(*arguments)


@pytest.mark.parametrize("folder", ["my photos", "写真", "a=b,c", "it's", "2024", "[x]"])
def test_awkward_paths_need_no_quoting(folder, colours):
    Path("photos").rename(folder)
    quantlib_run(*colours, f"data.path={folder}", f"output={folder} out", "format=int8")
    assert value("fp32", "top1", f"{folder} out") == 100


def test_the_sample_is_never_shown_as_accuracy(colours, capsys):
    quantlib_run(*colours, "data=sample", "format=int8")
    assert set(scores().metric) == {"agreement", "kl", "output_error"} and set(scores().data) == {"sample"}
    printed = capsys.readouterr().out
    assert printed.index("not accuracy") < printed.index("output_error") and "QUANTLIB_DATA" in printed


def test_the_sample_leads_with_kl_on_many_crops(colours, capsys):
    quantlib_run(*colours, "data=sample", "table=auto")
    assert set(scores().n_eval) == {64} and "kl" in capsys.readouterr().out.partition("metric")[2].splitlines()[2]


def test_several_formats_share_a_calibration_and_end_with_the_answer(colours, capsys, monkeypatch):
    calls, calibrate = [], ql.calibrate
    monkeypatch.setattr(ql, "calibrate", lambda *args, **more: calls.append(more["rows"]) or calibrate(*args, **more))
    quantlib_run(*colours, "formats=[int8,nia,int4]", "tolerance=50")
    table = scores(name="comparison").set_index("format")
    assert calls.count(1024) == 1 and list(table.index) == ["fp32", "int8", "nia", "int4"]
    assert table.bits["int4"] == pytest.approx(4 + 32 / 9) and table.megabytes["fp32"] == 36e-6
    assert table.delta["int8"] == 0 > table.delta_low["int8"]
    assert capsys.readouterr().out.splitlines()[-1].startswith("Use int4.")


def test_seeds_pool_their_calibrations(colours):
    quantlib_run(*colours, "format=int4", "seeds=3", "calibration.samples=3")
    each = scores().query("format == 'int4' and metric == 'kl'")
    assert list(each.seed) == [0, 1, 2] and each.value.nunique() > 1
    assert scores(name="comparison").kl.iloc[-1] == pytest.approx(each.value.mean())


def test_help_describes_every_setting(capsys):
    quantlib_run("--help")
    printed = capsys.readouterr().out
    assert all(f"format.{option} " in printed for option in FORMAT_OPTIONS)
    assert all(f"{key}:" in printed for key in settings.read_yaml("config").keys() - {"defaults", "hydra"})


def test_exports(colours, capsys):
    quantlib_run(*colours, "format=int8", "export=[safetensors,onnx]")
    onnx.checker.check_model(next(Path("outputs/models").glob("*.onnx")))
    printed = capsys.readouterr().out
    assert "int8 (target=onnx)" in printed and "as fast as FP32" in printed and "top1 100 (simulated: 100)" in printed
    loaded = ql.load_quantized(sys.modules["colournet"].build(), next(Path("outputs/models").glob("*.safetensors")))
    assert loaded(torch.eye(3)[:, :, None, None]).argmax(1).tolist() == [2, 1, 0]


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
def test_a_targets_own_formats_reach_the_report(target, colours):
    quantlib_run(*colours, "format=auto", f"format.target={target}")
    assert "int8_" in next(Path("outputs/reports").iterdir()).read_text()


def test_help_and_a_finished_run_do_not_import_torch(colours):
    quantlib_run(*colours)
    script = "import sys\nfrom quantlib_tasks.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    for arguments in (["--help"], colours):
        assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["model=pspnet"], "openmmlab"),
        (["format=int8", "export=onnx"], "onnx"),
        (["-m", "table=table2", "hydra/launcher=ray_gpu"], "cluster"),
    ],
)
def test_a_missing_extra_is_one_line_with_its_command(arguments, extra, here, monkeypatch, capsys):
    for module in ("engine.experiment", "engine.exporting", "cli.sweeps"):
        monkeypatch.setattr(f"quantlib_tasks.{module}.find_spec", lambda _: None)
    assert refusal(*arguments).endswith(f"pip install 'quantlib-fp8[{extra}]'")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("preset", "key"), [("ray_gpu", "ray.remote.num_gpus"), ("slurm_gpu", "gpus_per_node")])
def test_the_cluster_presets_take_one_gpu_a_job(preset, key):
    with initialize_config_module("quantlib_conf"):
        launcher = compose("config", [f"hydra/launcher={preset}"], return_hydra_config=True).hydra.launcher
    assert OmegaConf.select(launcher, key) == 1 and "hydra_plugins" in launcher._target_


def test_a_wheel_would_hold_every_package():
    root = Path(__file__).parents[3]
    layout = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([name, *path.parent.relative_to(root / folder).parts])
        for name, folder in layout["package-dir"].items()
        for path in (root / folder).rglob("*.py")
    }
    assert found == set(layout["packages"])
