from pathlib import Path

import pandas as pd

from quantlib.mac import Unit, rtl
from quantlib_tasks.cli import hardware
from quantlib_tasks.reports import claims
from quantlib_tasks.settings import compose

from ..runner_support import LOCAL, as_csv, quantlib_run, refusal, save_bert, scores, sentences

TEXTS = [*LOCAL[:2], "data.path=reviews.csv", "eval.resamples=20", "sensitivity.samples=0"]


def kl():
    return scores(name="comparison").kl.iloc[-1]


def test_a_format_in_a_file_runs_on_the_unit_and_an_edit_counts(here):
    save_bert("model")
    Path("reviews.csv").write_text(as_csv([(text, str(len(text) % 2)) for text in sentences(40)]))
    Path("own.yaml").write_text("exponent_bits: 3\nmantissa_bits: 4\nbias: 5\n")
    quantlib_run(*TEXTS, "format=own.yaml")
    simulated = kl()
    quantlib_run(*TEXTS, "format=own.yaml", "backend=mac", "unit.summation=aligned", "unit.window=4")
    assert kl() > 3 * simulated
    Path("own.yaml").write_text("values: [-1, 0, 0.3, 1]\n")
    quantlib_run(*TEXTS, "formats=[int8,own.yaml]")
    assert kl() > 3 * simulated and scores(name="comparison").bits.iloc[-1] < 3
    assert "need backend=mac" in refusal(*TEXTS, "unit.accumulator_bits=16")


def test_a_range_that_spans_the_limit_settles_nothing(tmp_path):
    table = pd.read_csv(Path(__file__).parents[3] / "results" / "hardware.csv")
    has_fp8 = table.design.str.contains("e2m5")
    for extra, verdict in [
        ((0.01, 0.04), "reproduced"),
        ((0.04, 0.06), "too close to call"),
        ((0.06, 1), "contradicted"),
    ]:
        table["area"] = 1 + has_fp8 * table.script.map(dict(zip(table.script.unique(), extra, strict=True)))
        table.to_csv(tmp_path / "hardware.csv")
        assert next(own for own in claims.claims(tmp_path) if own.claim.startswith("Area")).verdict == verdict


def test_a_narrow_unit_gets_its_area_energy_and_accuracy(here, monkeypatch):
    save_bert("model")
    Path("reviews.csv").write_text(as_csv([(text, str(len(text) % 2)) for text in sentences(40)]))
    Path("own.yaml").write_text("library: transformers\nname: model\nlabel: own\n")
    monkeypatch.setattr(hardware, "_ALIGNED", Unit(1, summation="aligned"))
    monkeypatch.setattr("quantlib_tasks.engine.hardware.DECODERS", ())
    monkeypatch.setattr("quantlib_tasks.engine.hardware._LEAST_PRODUCTS", 16)
    monkeypatch.setattr(rtl, "SCRIPTS", ["nf"])
    words = "hardware.models=[own.yaml] hardware.sets=[nia] hardware.accumulator_bits=[12] hardware.readings=false"
    hardware.run(compose([*words.split(), "data.path=reviews.csv", "eval.resamples=20"]))
    table = pd.read_csv("outputs/hardware.csv").set_index("design")
    assert table.energy["int8"] == 1 and table.energy["e4m3fn"] > 0 and (table.checked > 60_000).all()
    assert pd.read_csv("outputs/hardware_accuracy.csv").kl[0] > 0 and Path("outputs/hardware.png").exists()
