from pathlib import Path

from quantlib_tasks.store import read_result

from .runner_support import quantlib_run, value


def test_a_version_1_result_still_opens(here, capsys):
    """The file stands for what users have stored. Never write it again."""
    stored = Path(__file__).parents[1] / "fixtures" / "result_v1.json"
    Path("outputs/runs").mkdir(parents=True)
    Path("outputs/runs/old.json").write_text(stored.read_text())
    quantlib_run("table=table1")
    assert value("int4", "top1") == read_result(stored)["scores"]["top1"]["value"]
    Path("outputs/runs/old.json").write_text(stored.read_text().replace('"quantlib_result": 1', '"quantlib_result": 9'))
    quantlib_run("table=table1")
    assert "format version 9" in capsys.readouterr().err
