from pathlib import Path

import pytest

from quantlib import codecs, formats
from quantlib.codecs import constants, rule
from quantlib.runtime.simulate import Simulation
from quantlib_tasks.cli import regress
from quantlib_tasks.errors import Unavailable

from ..runner_support import save_bert, sentences


def flush_subnormals(monkeypatch):
    simulate = codecs.simulate
    monkeypatch.setattr(
        codecs,
        "simulate",
        lambda x, format, *rest, **more: simulate(x, formats.without_subnormals(format), *rest, **more),
    )


def truncate(monkeypatch):
    def toward_zero(x, format, scale, *_, **__):
        scaled = rule.clip(x / scale, grid := constants.grid_for(format, x))
        step = rule.step_at(scaled, grid, grid.one)
        return (scaled / step).trunc() * step * scale

    monkeypatch.setattr(codecs, "simulate", toward_zero)


def skip_one_input(monkeypatch):
    """At run time only: the plan still lists the layer."""
    rounded = Simulation.round_input
    monkeypatch.setattr(
        Simulation,
        "round_input",
        lambda self, x, axis: x if self.site.layer.endswith("attention.self.key") else rounded(self, x, axis),
    )


@pytest.mark.parametrize("fault", [flush_subnormals, truncate, skip_one_input])
def test_the_regression_check_trips_on_each_fault(fault, here, monkeypatch, capsys):
    save_bert("model")
    Path("own.txt").write_text("\n".join(sentences(60)))
    monkeypatch.setattr(regress, "CASES", {"hf": regress.Case("model.name=model data.path=own.txt", "e3m4")})

    def check(*arguments):
        monkeypatch.setattr("sys.argv", ["regress", *arguments])
        regress.main()

    check("--update")
    check()
    assert "The gate passed" in capsys.readouterr().out
    fault(monkeypatch)
    with pytest.raises(SystemExit, match="3"):
        check()


def test_a_model_that_cannot_be_had_fails_the_check_but_is_not_called_a_change(here, monkeypatch):
    def outage(*_):
        raise Unavailable("The hub is down.")

    monkeypatch.setattr(regress.Experiment, "of", outage)
    monkeypatch.setattr("sys.argv", ["regress", "gpt2"])
    with pytest.raises(SystemExit, match=r"gpt2 could not be checked\. No accuracy moved"):
        regress.main()
