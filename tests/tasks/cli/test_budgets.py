from pathlib import Path

from ..runner_support import LOCAL, as_csv, quantlib_run, refusal, save_bert, scores, sentences

TEXTS = [*LOCAL[:2], "data.path=reviews.csv", "eval.resamples=20", "sensitivity.samples=0"]


def write_project():
    save_bert("model")
    Path("reviews.csv").write_text(as_csv([(text, str(len(text) % 2)) for text in sentences(200)]))


def test_several_budgets_stand_beside_the_uniform_formats(here):
    write_project()
    quantlib_run(*TEXTS, "formats=[int8,auto]", "format.bits=[4,7]")
    table = scores(name="comparison").set_index("format")
    assert list(table.index) == ["fp32", "int8", "auto (bits=4)", "auto (bits=7)"]
    assert table.bits["auto (bits=4)"] <= 4 < table.bits["auto (bits=7)"] <= 7 < table.bits["int8"]
    assert "need auto among" in refusal(*TEXTS, "formats=[int8,fp8]", "format.bits=4")


def test_max_drop_searches_on_one_half_and_reports_the_other(here, capsys):
    write_project()
    for words in (["format=int8"], ["format=auto", "format.max_drop=100"]):
        quantlib_run(*TEXTS, *words)
    whole, half = scores().n_eval.iloc[[0, -1]]
    assert half == whole // 2 and "one half of the evaluation data" in capsys.readouterr().out
    assert scores(name="comparison").bits.iloc[-1] < 3.5


def test_the_frontier_is_drawn(here):
    write_project()
    quantlib_run(*TEXTS, "table=frontier", "calibration.samples=16", "table.columns={FP32:fp32}")
    assert Path("outputs/frontier.png").stat().st_size > 10_000
