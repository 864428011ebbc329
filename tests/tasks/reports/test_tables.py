from pathlib import Path

import pytest

from quantlib_tasks.errors import Unavailable
from quantlib_tasks.models import checkpoints

from ..runner_support import numbers, quantlib_run, refusal, save_bert, scores, sentences


def test_the_seven_columns_in_three_forms(table, capsys):
    quantlib_run(*table)
    columns = ["FP32", "INT8", "NIA", "Mixed FP8", "Mixed FP8(r)", "All Mixed", "Limited Mix"]
    assert list(numbers("outputs").column.unique()) == columns
    for text in (
        capsys.readouterr().out,
        Path("outputs/table2.md").read_text(),
        Path("outputs/table2.tex").read_text(),
    ):
        assert all(column in text for column in columns) and "9 samples (9 to calibrate)" in text
    quantlib_run(*table[:-1], "output=together")
    assert numbers("together").equals(numbers("outputs"))


def test_table_1_is_read_off_the_codes(here):
    quantlib_run("table=table1")
    frame = scores(name="table1").set_index("format")
    assert list(frame.loc[["e5m2", "e4m3", "e4m3fn", "e3m4", "e2m5", "hif8"], "max"]) == [
        57344,
        240,
        448,
        15.5,
        3.9375,
        32768,
    ]
    assert list(frame.loc[["e5m2_ieee", "e4m3fn", "e4m3"], "nan_codes"]) == [6, 2, 0]


@pytest.fixture
def glue_table(here):
    """Table 3 for three tasks, of which RTE has no data."""
    save_bert("bert", ("LABEL_0", "LABEL_1"))
    rows = [(text, index % 2) for index, text in enumerate(sentences(30))]
    for folder, lines in {
        "SST-2": ["sentence\tlabel", *(f"{text}\t{label}" for text, label in rows)],
        "CoLA": [f"x\t{label}\t\t{text}" for text, label in rows],
    }.items():
        Path("data/glue", folder).mkdir(parents=True)
        for split in ("train", "dev"):
            Path("data/glue", folder, f"{split}.tsv").write_text("\n".join(lines))
    return ["table=table3", "table.glue_tasks=[sst2,rte,cola]", "model.checkpoint=bert", "data.root=data"]


def test_a_row_that_cannot_be_had_keeps_its_place_and_its_reason(glue_table, capsys):
    quantlib_run(*glue_table)
    assert "".join(capsys.readouterr()).count("No data at") == 1
    frame = scores(name="table3")
    assert list(frame.row.unique()) == ["sst2", "rte", "cola", "GLUE mean (2 of 3)"]
    assert "No data at data/glue/RTE" in frame[frame.row == "rte"].reason.item()
    fp32 = frame[frame.column == "FP32"].groupby("row").value.first()
    assert fp32["GLUE mean (2 of 3)"] == pytest.approx((fp32["sst2"] + fp32["cola"]) / 2)


def test_any_other_failure_fails_the_run_after_the_other_rows(glue_table):
    Path("data/glue/SST-2/dev.tsv").write_text("index\tsentence\n0\tgood film\n")
    assert "validation (dev) split" in refusal(*glue_table)
    assert scores(name="table3").query("row == 'cola'").value.notna().all()


def test_a_bert_that_cannot_be_fetched_names_the_command_that_trains_one(glue_table, monkeypatch):
    def unreachable(name, *_):
        raise Unavailable(f"Cannot fetch {name}.")

    monkeypatch.setattr(checkpoints, "_named", unreachable)
    assert 'make finetune ARGS="finetune.tasks=sst2"' in refusal("model=bert", "glue.task=SST-2", "data.root=data")
