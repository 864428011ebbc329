import errno
import multiprocessing
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import quantlib as ql
from quantlib_tasks import checkpoints, evaluation
from quantlib_tasks.errors import Unavailable
from quantlib_tasks.store import Store
from quantlib_tasks.task import mean

from .runner_support import quantlib_run, refusal, save_bert, scores, sentences, value

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def table(colours):
    # Too little memory for two models, so that each column is stored apart.
    return [*colours, "table=table2", "eval.memory_gb=0"]


def numbers(output):
    return scores(output, "table2").drop(columns="select_seconds")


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


def test_recipes_that_agree_share_a_run_and_keep_their_own_records(colours, monkeypatch):
    applied, apply = [], ql.apply
    monkeypatch.setattr(ql, "apply", lambda model, plan: applied.append(plan) or apply(model, plan))
    more = ["+table.columns.first=nia", "+table.columns.same=e4m3fn"]
    quantlib_run(*colours, "table=auto", *more)
    assert [plan.recipe["name"] for plan in applied if plan.sites] == ["all_mixed", "auto", "nia"]
    quantlib_run(*colours, "format=e4m3fn", "output=alone")
    assert value("nia", "kl") == value("e4m3fn", "kl") == value("e4m3fn", "kl", "alone") != value("auto", "kl")
    plans = map(ql.Plan.load, Path("outputs/plans").glob("*.json"))
    assert {plan.recipe["name"] for plan in plans} == {"all_mixed", "auto", "nia", "e4m3fn"}


def test_a_layer_report_does_not_depend_on_the_other_recipes(colours):
    """Without scales, the two recipes give one plan. They sample other rows, as one takes a sample at a time."""
    columns = ["+table.columns.first={name:mxfp8}", "+table.columns.same={name:mxfp8,input_scale:moving_average}"]
    quantlib_run(*colours, "table=auto", "calibration.rows=16", *columns)
    quantlib_run(*colours, "format=mxfp8", "format.input_scale=moving_average", "calibration.rows=16", "output=alone")
    [alone] = [result for result in Store("alone").everything() if "layers" in result]
    assert Store("outputs").get(alone["id"])["layers"] == alone["layers"]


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


def test_the_interval_is_a_paired_bootstrap():
    random = np.random.default_rng(1)
    reference = random.random(800) < 0.7
    own = reference & (random.random(800) < 0.95)
    counts = evaluation.bootstrap_counts(800, 4000)
    found = evaluation.summarise({"top1": mean(own, counts)}, {"top1": mean(reference, counts)})["top1"]
    expected = stats.bootstrap(
        (own, reference), lambda a, b: a.mean() - b.mean(), paired=True, method="percentile", rng=0
    )
    assert found["delta"] == pytest.approx(own.mean() - reference.mean())
    assert (found["delta_low"], found["delta_high"]) == pytest.approx(tuple(expected.confidence_interval), abs=0.002)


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


def test_a_row_that_cannot_be_had_keeps_its_place_and_its_reason(glue_table):
    quantlib_run(*glue_table)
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


def start(*arguments):
    (process := FORK.Process(target=quantlib_run, args=arguments)).start()
    return process


def test_a_table_killed_20_times_equals_one_that_was_not(table):
    quantlib_run(*table, "output=warm")
    began = time.monotonic()
    start(*table, "output=whole").join()
    duration, chance = time.monotonic() - began, random.Random(0)
    for output in ("first", "second", "third", "fourth"):
        finished = set()
        for _ in range(5):
            process = start(*table, f"output={output}")
            process.join(chance.uniform(0.4, 1) * duration)
            process.kill()
            process.join()
            stored = {result["id"] for result in Store(output).everything()}
            assert finished <= stored
            finished = stored
        quantlib_run(*table, f"output={output}")
        assert numbers(output).equals(numbers("whole"))


def test_two_tables_at_once_share_a_store(table):
    quantlib_run(*table, "output=alone")
    processes = [start(*table), start(*table)]
    for process in processes:
        process.join()
        assert process.exitcode == 0
    assert numbers("outputs").equals(numbers("alone"))
    assert len(scores()) == len(scores("alone"))


@pytest.mark.parametrize("writes_that_fit", [2, 9, 14])
def test_a_full_disk_loses_no_finished_result(writes_that_fit, table, monkeypatch):
    quantlib_run(*table, "output=roomy")
    room = iter(range(writes_that_fit))

    def fsync(descriptor):
        if next(room, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fsync)
        assert "No space left" in refusal(*table)
    assert len(Store("outputs").everything()) == min(max(writes_that_fit - 6, 0), 7)
    quantlib_run(*table)
    assert numbers("outputs").equals(numbers("roomy"))
