import json
from pathlib import Path

import pytest

from quantlib_tasks import data

from ..runner_support import (
    LOCAL,
    as_csv,
    quantlib_run,
    refusal,
    save_bert,
    scores,
    sentences,
)
from ..vision_support import configure

FILES = {
    "bom and crlf.csv": lambda rows: "\ufeff" + as_csv(rows).replace("\n", "\r\n"),
    "semicolons.CSV": lambda rows: as_csv(rows, ";"),
    "tabs.tsv": lambda rows: as_csv(rows, "\t", ("Text", " LABEL")),
    "title.csv": lambda rows: "Reviews from March,\n\n" + as_csv(rows),
    "empty rows.csv": lambda rows: as_csv(rows).replace("\n", "\n,\n\n"),
    "quoted.csv": lambda rows: as_csv([(f'"{text}"', label.upper()) for text, label in rows]),
    "numbers.csv": lambda rows: as_csv([(text, "1.0" if label == "positive" else "0") for text, label in rows]),
    "quoted.tsv": lambda rows: as_csv([(f'"{text}"', label) for text, label in rows], "\t"),
    "tabs.txt": lambda rows: as_csv(rows, "\t"),
    "lines.jsonl": lambda rows: "\n\n".join(json.dumps({"Text": text, "label": label}) for text, label in rows),
}


@pytest.mark.parametrize("name", FILES)
def test_a_text_file_as_people_save_it(name, here):
    save_bert("model")
    rows = [(text, ("negative", "positive")[index % 3 > 0]) for index, text in enumerate(sentences(24))]
    Path("clean.csv").write_text(as_csv(rows))
    Path(name).write_bytes(FILES[name](rows).encode())
    quantlib_run(*LOCAL, "data.path=clean.csv", "output=clean")
    quantlib_run(*LOCAL, f"data.path={name}")
    assert "accuracy" in set(scores().metric) and list(scores().value) == list(scores("clean").value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"review,label\ngood,1\n", "no header line with the columns"),
        (b"text,label\ngood, very good,1\n", "line 2: 3 fields"),
        (b"text,label\ngood,1\nbad,\n", "row 2 has no label"),
        (b"text,label\ngood,happy\nbad,sad\n", "model.labels"),
        (b"text,label\n", "no rows"),
        (b"text,label\n,1\n,0\n", "is empty"),
    ],
)
def test_a_text_file_that_cannot_be_trusted_says_why(content, message, here):
    save_bert("model")
    Path("own.csv").write_bytes(content)
    assert message in refusal(*LOCAL, "data.path=own.csv")


def read_own(*overrides):
    splits = data.read(configure("data.path=own.csv", *overrides), "text")
    return {sample.input[0] for sample in (*splits.calibration, *splits.evaluation)}, splits


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_excels_encodings_and_long_fields(encoding, here):
    texts = {"café “crème”", "5 € " * 50_000 + "net"}
    Path("own.csv").write_text(as_csv([(text, "1") for text in texts]), encoding=encoding)
    assert read_own()[0] == texts


def test_a_column_that_may_hold_labels_is_mentioned(here):
    Path("own.csv").write_text(as_csv([("good", "1"), ("bad", "0")], header=("text", "sentiment")))
    assert "sentiment" in read_own()[1].notes[0] and read_own("data.label=sentiment")[1].is_labelled


def test_own_calibration_data_goes_with_any_evaluation_data(here):
    Path("own.txt").write_text("one\ntwo\n")
    splits = data.read(configure("data=sample", "data.calibration_path=own.txt"), "text")
    assert {sample.input for sample in splits.calibration} == {("one",), ("two",)}
