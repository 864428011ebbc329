"""Publishing, the claims, the figures, and the regression check's power to fail."""

import re
from pathlib import Path

import pytest
import torch
from PIL import Image

import quantlib as ql
from quantlib import codecs, formats, launch, rewrite, rule
from quantlib_tasks.layers import describe_layers
from quantlib_tasks.reports import claims, publish, regress

from .runner_support import quantlib_run, save_bert, sentences, write_model_file


@pytest.mark.parametrize(
    ("published", "low", "high", "expected"),
    [
        (4, 3, 5, "reproduced"),
        (-4, -5, -3, "reproduced"),
        (4, 1, 2, "same direction"),
        (4, -1, 5, "too close to call"),
        (0, -1, 1, "too close to call"),
        (4, -1, 1, "contradicted"),
        (4, -3, -1, "contradicted"),
        (0, 1, 2, "contradicted"),
    ],
)
def test_the_verdict_rule(published, low, high, expected):
    assert claims.verdict(published, low, high) == expected


def test_published_tables_carry_their_records_and_feed_the_claims(colours):
    for model in ("resnet50", "mobilenetv2"):
        write_model_file(model)
    tables = ["table2", "table4", "table5", "figures", "differences"]
    for table in tables:
        quantlib_run(
            f"table={table}", "table.models=[resnet50.yaml,mobilenetv2.yaml]", "data.path=photos", "eval.resamples=20"
        )
    publish.publish(Path("outputs"), tables)
    assert all(Image.open(f"results/figure{number}.png").width > 900 for number in (3, 4, 5))
    found = {claim.claim: claim for claim in claims.claims(Path("results"))}
    # Every recipe names these colours without a mistake.
    assert found["mixed_fp8 minus int8, mobilenetv2"][1:] == ("+3.99", "+0.00 [+0.00, +0.00]", "contradicted")
    assert found["all_mixed minus int8, detection"].verdict.startswith("not tested")
    page = claims.write(Path("results")).read_text()
    assert re.search(r"mobilenetv2 *\| Mixed FP8\(r\), log step *\| \+0.00 \[\+0.00, \+0.00\]", page)
    quantlib_run(*colours, "table=table2", "data=sample")
    with pytest.raises(ValueError, match="embedded sample"):
        publish.publish(Path("outputs"), ["table2"])


def test_a_layers_histogram_keeps_a_thin_tail_thin():
    layer = torch.nn.Linear(100, 1)
    calibration = ql.calibrate(
        layer, [torch.full((1000, 100), 0.01).index_put_((torch.tensor(0),) * 2, torch.ones(()))]
    )
    histogram = describe_layers(calibration, ql.select(calibration, "int8"))[0]["input_histogram"]
    assert [share for share in histogram if share] == [0.01, 1000]


def flush_subnormals(monkeypatch):
    simulate = codecs.simulate
    monkeypatch.setattr(
        codecs, "simulate", lambda x, format, *rest: simulate(x, formats.without_subnormals(format), *rest)
    )


def truncate(monkeypatch):
    def toward_zero(x, format, scale, *_):
        scaled = rule.clip(x / scale, grid := launch.grid_for(format, x))
        step = rule.step_at(scaled, grid, grid.one)
        return (scaled / step).trunc() * step * scale

    monkeypatch.setattr(codecs, "simulate", toward_zero)


def skip_one_input(monkeypatch):
    """At run time only: the plan still lists the layer."""
    rounded = rewrite.Quantizer.input
    monkeypatch.setattr(
        rewrite.Quantizer,
        "input",
        lambda self, x, axis: x if self.site.layer.endswith("attention.self.key") else rounded(self, x, axis),
    )


@pytest.mark.parametrize("fault", [flush_subnormals, truncate, skip_one_input])
def test_the_regression_check_trips_on_each_fault(fault, here, monkeypatch, capsys):
    save_bert("model")
    Path("own.txt").write_text("\n".join(sentences(60)))
    monkeypatch.setattr(regress, "CASES", {"hf": (["model.name=model", "data.path=own.txt"], ["e3m4"])})

    def check(*arguments):
        monkeypatch.setattr("sys.argv", ["regress", *arguments])
        regress.main()

    check("--update")
    check()
    assert "0 values moved" in capsys.readouterr().out
    fault(monkeypatch)
    with pytest.raises(SystemExit, match="beyond the tolerances"):
        check()
