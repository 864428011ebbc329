import errno
import multiprocessing
import os
import random
import time
from pathlib import Path

import pytest

import quantlib as ql
from quantlib_tasks.classification import Classification
from quantlib_tasks.store import Store

from ..runner_support import numbers, quantlib_run, refusal, scores, value

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_recipes_that_agree_share_a_run_and_keep_their_own_records(colours, monkeypatch):
    applied, apply = [], ql.apply
    monkeypatch.setattr(ql, "apply", lambda model, plan, backend: applied.append(plan) or apply(model, plan))
    more = ["+table.columns.first=nia", "+table.columns.same=e4m3fn"]
    quantlib_run(*colours, "table=auto", *more)
    assert [plan.recipe["name"] for plan in applied if plan.sites] == ["all_mixed", "auto", "nia"]
    quantlib_run(*colours, "format=e4m3fn", "output=alone")
    assert value("nia", "kl") == value("e4m3fn", "kl") == value("e4m3fn", "kl", "alone") != value("auto", "kl")
    plans = map(ql.Plan.load, Path("outputs/plans").glob("*.json"))
    assert {plan.recipe["name"] for plan in plans} == {"all_mixed", "auto", "nia", "e4m3fn"}


def test_a_layer_report_does_not_depend_on_the_other_recipes(colours):
    """The two recipes sample other rows, as one takes a sample at a time."""
    average = "overrides:{0:{input_scale:moving_average}}"
    columns = ["+table.columns.first={name:hif8_cast}", f"+table.columns.same={{name:hif8_cast,{average}}}"]
    quantlib_run(*colours, "table=auto", "calibration.rows=16", *columns)
    quantlib_run(*colours, "format=hif8_cast", "calibration.rows=16", "output=alone")
    [alone] = [result for result in Store("alone").everything() if "layers" in result]
    assert Store("outputs").get(alone["id"])["layers"] == alone["layers"]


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


@pytest.mark.parametrize("writes_that_fit", [2, 21, 23])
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
    assert bool(Store("outputs").everything()) == (writes_that_fit > 2)
    quantlib_run(*table)
    assert numbers("outputs").equals(numbers("roomy"))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_an_interrupted_evaluation_repeats_no_batch(rounding, colours, monkeypatch):
    command = [*colours, "format=int4", f"format.rounding={rounding}", "eval.batch_size=1"]
    quantlib_run(*command, "output=whole")
    done, outcomes = [], Classification.outcomes

    def counted(*arguments):
        done.append(None)
        if len(done) == 15:
            raise KeyboardInterrupt
        return outcomes(*arguments)

    monkeypatch.setattr(Classification, "outcomes", counted)
    assert "resume" in refusal(*command)
    quantlib_run(*command)
    assert len(done) == 2 * 9 + 1
    assert list(scores().value) == list(scores("whole").value)
    assert not list(Path("outputs/progress").iterdir())
