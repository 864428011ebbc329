import os
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from quantlib_tasks.engine import evaluation

from ..runner_support import quantlib_run, scores, value


def change_weights():
    save_file({"0.weight": 2 * load_file("net.safetensors")["0.weight"]}, "other.safetensors")
    Path("other.safetensors").replace("net.safetensors")


CHANGES = {
    "seed": "seed=1",
    "limit": "eval.limit=4",
    "samples": "calibration.samples=3",
    "method": "format.per_channel=true",
    "dtype": "dtype=bfloat16",
    "preprocessing": "model.image.crop=1.0",
    "checkpoint": change_weights,
    "image": lambda: Path("photos/red/0.png").write_bytes(Path("photos/red/1.png").read_bytes()),
    "label": lambda: Path("photos/red/5.png").rename("photos/blue/6.png"),
    "code": lambda: Path("colournet.py").write_text(Path("colournet.py").read_text() + "changed = 1"),
}


@pytest.fixture
def calls(monkeypatch):
    calls, evaluate = [], evaluation.evaluate
    monkeypatch.setattr(evaluation, "evaluate", lambda *args: (calls.append(args), evaluate(*args)))
    return calls


@pytest.mark.parametrize("change", CHANGES)
def test_only_an_unchanged_run_is_served_from_the_store(change, colours, calls):
    for extra in ([], ["workers=0"]):
        quantlib_run(*colours, "format=int8", *extra)
    assert len(calls) == 1
    how = CHANGES[change]
    quantlib_run(*colours, "format=int8", *([how] if isinstance(how, str) else (how(), [])[1]))
    assert len(calls) == 2


def test_what_changes_no_score_computes_nothing(colours, calls):
    quantlib_run(*colours)
    Path("colournet.py").write_text("# a remark\n" + Path("colournet.py").read_text())
    for path in (Path("net.safetensors"), *Path("photos").rglob("*.png")):
        os.utime(path, (1, 1))
    quantlib_run(*colours, "device=cpu")
    assert len(calls) == 1


def test_a_checkpoint_is_known_by_its_content_and_recomputing_says_why(colours, capsys):
    quantlib_run(*colours, "format=int8")
    before = Path("net.safetensors").stat()
    save_file({"0.weight": load_file("net.safetensors")["0.weight"].roll(1, 0)}, "other.safetensors")
    shutil.copyfile("other.safetensors", "net.safetensors")
    os.utime("net.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    quantlib_run(*colours, "format=int8")
    assert value("fp32", "top1") == 0
    assert "since the stored result has another checkpoint" in capsys.readouterr().err


def test_an_edit_to_an_imported_module_is_never_served_stale(colours, monkeypatch):
    Path("finish.py").write_text("def hook(module, inputs, output): return output")
    source = Path("colournet.py").read_text().replace("return", "net =")
    Path("colournet.py").write_text(
        f"import finish\n{source}    net.register_forward_hook(finish.hook)\n    return net"
    )
    quantlib_run(*colours)
    Path("finish.py").write_text("def hook(module, inputs, output): return output.roll(1, 1)")
    for module in ("finish", "colournet"):
        monkeypatch.delitem(sys.modules, module)
    quantlib_run(*colours)
    assert value("fp32", "top1") == 0


def test_a_damaged_record_and_a_deleted_plan_cost_only_themselves(colours, capsys):
    for format in ("int8", "nia"):
        quantlib_run(*colours, f"format={format}")
    next(Path("outputs/runs").glob("*int8*")).write_text('{"quantlib_res')
    content = (plan := next(Path("outputs/plans").glob("*nia*.json"))).read_bytes()
    plan.unlink()
    quantlib_run(*colours, "format=nia")
    assert plan.read_bytes() == content and "is damaged" in capsys.readouterr().err
    quantlib_run(*colours, "format=int8")
    assert set(scores().format) == {"fp32", "int8", "nia"}


def test_rows_of_the_csv_can_be_told_apart(colours):
    for extra in ("seed=0", "model.image.crop=1.0", "calibration.rows=7", "format.per_channel=true"):
        quantlib_run(*colours, "format=int8", extra)
    rows = scores().query("format == 'int8' and metric == 'kl'")
    assert len(rows[["options", "settings"]].drop_duplicates()) == len(rows) == 4
