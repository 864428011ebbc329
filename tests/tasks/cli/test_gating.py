import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from quantlib_tasks.reports import gate

from ..runner_support import LOCAL, WORDS, quantlib_run, refusal, save_gpt, tokenizer, write_photos

BASELINE = "gate.baseline=accuracy.json"


def status(*arguments):
    try:
        quantlib_run(*arguments)
    except SystemExit as exit:
        return exit.code
    return 0


@pytest.fixture
def many(colours):
    shutil.rmtree("photos")
    write_photos(Path("photos"), 30)
    return [*colours, "eval.resamples=300", "calibration.samples=9"]


def confuse_two_classes():
    save_file({"0.weight": load_file("net.safetensors")["0.weight"][[1, 0, 2]]}, "other.safetensors")
    return "model.checkpoint=other.safetensors"


def test_a_drop_from_fp32_fails_with_a_summary(many, capsys):
    weight = load_file("net.safetensors")["0.weight"]
    save_file({"0.weight": weight + 30}, "net.safetensors")  # the same model, whose INT4 weights are all equal
    assert status(*many, "format=int4", "gate.max_drop=90") == 0
    assert status(*many, "format=int4", "gate.max_drop=10") == 3
    assert "int4's top1 is" in capsys.readouterr().out.splitlines()[-1]
    assert "**The gate failed" in Path("outputs/gate.md").read_text()


def test_it_says_when_its_samples_are_too_few(many, capsys):
    for limit, is_blind in ((1, True), (10, False)):
        assert status(*many, "format=int8", f"gate.max_drop={limit}") == 0
        assert ("too few" in capsys.readouterr().out) == is_blind


def test_a_baseline_passes_the_same_model_and_fails_a_worse_one(many, capsys):
    assert "gate.update=true" in refusal(*many, BASELINE)
    quantlib_run(*many, "format=int8", BASELINE, "gate.update=true")
    stored = Path("accuracy.json").read_bytes()
    assert len(stored) < 20_000
    assert status(*many, "format=int8", BASELINE, "output=elsewhere") == 0
    assert status(*many, "format=int8", BASELINE, confuse_two_classes()) == 3
    assert "fp32's top1 is" in capsys.readouterr().out and Path("accuracy.json").read_bytes() == stored


def test_a_baseline_sees_the_error_grow_and_names_the_layers(many, capsys):
    quantlib_run(*many, "format=int8", BASELINE, "gate.update=true")
    assert status(*many, "format=int5", BASELINE) == 3
    printed = capsys.readouterr().out
    assert "int5's output_error is" in printed and "int8/int8 to int5/int5" in printed
    assert status(*many, "format=int5", BASELINE, "gate.max_error_growth=null") == 0


def test_a_baseline_from_other_data_is_refused_before_any_work(many):
    quantlib_run(*many, BASELINE, "gate.update=true")
    Path("photos/red/0.png").unlink()
    assert "from other data" in refusal(*many, BASELINE, "output=unused") and not Path("unused").exists()


def test_an_update_replaces_nothing_but_a_baseline(many):
    Path("accuracy.json").write_text(content := json.dumps({"mine": 1}))
    assert "not a baseline" in refusal(*many, BASELINE, "gate.update=true")
    assert Path("accuracy.json").read_text() == content


def test_a_higher_perplexity_is_a_drop(here):
    model, text = save_gpt("model"), " ".join(WORDS * 40)
    tokens, optimizer = torch.tensor([tokenizer()(text).input_ids[:16]]), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained("model")
    Path("own.txt").write_text(text)
    command = [*LOCAL, "data.path=own.txt", "lm.window=13", "gate.max_drop=0.05", "eval.resamples=300"]
    assert [status(*command, f"format={format}") for format in ("int8", "int2")] == [0, 3]


def test_float_noise_is_no_drop():
    def result(shift):
        values = (20 + shift) * np.random.default_rng(0).normal(1, 0.05, 1001)
        scores = {"scores": {"perplexity": {"value": values[0]}}, "resampled": {"perplexity": values[1:]}}
        return {"format": "fp32", "task": "perplexity", "n_eval": 50, "is_labelled": True, "formats": {}, **scores}

    baseline = {"results": {"fp32": result(0)}}
    checks = (next(gate.against_baseline({"fp32": result(shift)}, baseline, 0, None)) for shift in (5e-4, 0.5))
    assert [check.has_failed for check in checks] == [False, True]
