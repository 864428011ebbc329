from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers

from .runner_support import (
    LOCAL,
    ORACLES,
    logits_of,
    quantlib_run,
    refusal,
    save_bert,
    scores,
    sentences,
    value,
    write_glue,
)


@pytest.mark.parametrize(
    "names", [("not_equivalent", "equivalent"), ("Equivalent", "Not equivalent"), ("LABEL_0", "LABEL_1")]
)
def test_mrpc_with_its_bom_and_literal_quotes(names, here):
    model, left, right = save_bert("model", names), [f'"{text}' for text in sentences(40)], sentences(40, 1)
    labels = np.arange(40) % 3 > 0
    rows = [f"{int(label)}\t1\t2\t{a}\t{b}" for label, a, b in zip(labels, left, right, strict=True)]
    write_glue("MRPC", ["\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", *rows])
    quantlib_run(*LOCAL, "data.root=data")
    predictions = logits_of(model, left, right).argmax(1).numpy() == (names[0] != "Equivalent")
    assert 0 < predictions.mean() < 1
    for name in ("accuracy", "f1"):
        assert value("fp32", name) == pytest.approx(100 * ORACLES[name](labels, predictions))
    assert value("fp32", "glue_score") == pytest.approx((value("fp32", "accuracy") + value("fp32", "f1")) / 2)


def test_stsb_is_a_regression(here):
    model, left, right, labels = save_bert("model", ["score"]), sentences(30), sentences(30, 1), np.arange(30) % 5 / 2
    write_glue("STS-B", ["sentence1\tsentence2\tscore", *map("{}\t{}\t{}".format, left, right, labels)])
    quantlib_run(*LOCAL, "data.root=data", "glue.task=stsb")
    for name in ("pearson", "spearman"):
        assert value("fp32", name) == pytest.approx(
            100 * ORACLES[name](labels, logits_of(model, left, right)[:, 0]), abs=1e-3
        )


@pytest.mark.parametrize("has_names", [True, False])
def test_mnli_in_another_label_order(has_names, here):
    order = ["contradiction", "entailment", "neutral"]
    model, left, right = (
        save_bert("model", order if has_names else [f"LABEL_{n}" for n in range(3)]),
        sentences(20),
        sentences(20, 1),
    )
    guesses = logits_of(model, left, right).argmax(1)
    for splits, shift in ((("train", "dev_matched"), 0), (("dev_mismatched",), 1)):
        rows = [f"{a}\t{b}\t{order[(guess + shift) % 3]}" for a, b, guess in zip(left, right, guesses, strict=True)]
        write_glue("MNLI", ["sentence1\tsentence2\tgold_label", *rows], splits)
    arguments = [*LOCAL, "data.root=data", "glue.task=mnli"]
    if not has_names:
        assert "model.labels" in refusal(*arguments)
    quantlib_run(*arguments, *([] if has_names else [f"model.labels=[{','.join(order)}]"]))
    assert [value("fp32", name) for name in ("accuracy_matched", "accuracy_mismatched", "glue_score")] == [100, 0, 50]


def test_glue_from_the_hub_and_its_unlabelled_test_split(here, monkeypatch):
    model, texts = save_bert("model"), sentences(12)
    labels = logits_of(model, texts).argmax(1).tolist()

    def load_dataset(name, task, split):
        assert (name, task) == ("nyu-mll/glue", "sst2") and split in ("train", "validation")
        return datasets.Dataset.from_dict({"sentence": texts, "label": labels, "idx": range(12)})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    quantlib_run(*LOCAL, "glue.task=sst2")
    assert value("fp32", "accuracy") == 100
    labels = [-1] * 12
    assert "validation" in refusal(*LOCAL, "glue.task=sst2")


def test_without_the_hub_only_data_auto_falls_back_to_the_sample(here, monkeypatch):
    def load_dataset(*_, **__):
        raise ConnectionError("offline")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    save_bert("model", kind=transformers.BertForMaskedLM)
    assert "Cannot read nyu-mll/glue" in refusal(*LOCAL, "data=hub")
    quantlib_run(*LOCAL)
    assert set(scores().data) == {"sample"} and set(scores().metric) == {"agreement", "kl", "output_error"}


def test_an_untrained_head_is_never_scored(here):
    save_bert("model", kind=transformers.BertForMaskedLM)
    Path("own.csv").write_text("text,label\ngood,1\nbad,0\n")
    assert "not trained for this task" in refusal(*LOCAL, "data.path=own.csv")


def test_own_texts_are_cut_only_at_the_models_length_and_counted(here, capsys):
    model, texts = save_bert("model"), ["the " * 200 + text for text in sentences(12)]
    rows = zip([*texts, "film " * 600], [*logits_of(model, texts).argmax(1).tolist(), 0], strict=True)
    Path("own.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    Path("other.txt").write_text("good film")
    quantlib_run(*LOCAL, "data.path=own.csv", "data.calibration_path=other.txt")
    assert value("fp32", "accuracy") >= 92 and "1 of 13 texts were cut at 512 tokens" in capsys.readouterr().out
