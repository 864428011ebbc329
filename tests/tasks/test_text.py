import json
import math
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from sklearn import metrics

from quantlib_tasks import cli, finetune
from quantlib_tasks.cache import finetuned_folder
from quantlib_tasks.evaluation import bootstrap_counts
from quantlib_tasks.logits import METRICS

from .runner_support import logits_of, quantlib_run, refusal, save_bert, save_gpt, scores, sentences, tokenizer, value

ORACLES = {
    "accuracy": metrics.accuracy_score,
    "f1": metrics.f1_score,
    "matthews": metrics.matthews_corrcoef,
    "pearson": lambda a, b: stats.pearsonr(a, b).statistic,
    "spearman": lambda a, b: stats.spearmanr(a, b).statistic,
}
LOCAL = ["model=hf", "model.name=model", "format=int8", "eval.resamples=20"]


@pytest.mark.parametrize("name", METRICS)
def test_metrics_equal_scikit_learns_and_scipys_on_every_resample(name):
    labels, predictions = np.random.default_rng(0).integers(6 if name in ("pearson", "spearman") else 2, size=(2, 60))
    counts = bootstrap_counts(60, 10)
    expected = [ORACLES[name](labels.repeat(row), predictions.repeat(row)) for row in counts]
    assert METRICS[name](labels, predictions, counts) == pytest.approx(expected)


def write_glue(folder, lines, splits=("train", "dev")):
    Path("data/glue", folder).mkdir(parents=True, exist_ok=True)
    for split in splits:
        Path("data/glue", folder, f"{split}.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")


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
    assert set(scores().data) == {"sample"} and set(scores().metric) == {"agreement", "kl"}


def test_an_untrained_head_is_never_scored(here):
    save_bert("model", kind=transformers.BertForMaskedLM)
    Path("own.csv").write_text("text,label\ngood,1\nbad,0\n")
    assert "not trained for this task" in refusal(*LOCAL, "data.path=own.csv")


def as_csv(rows, mark=",", header=("text", "label")):
    return "\n".join(mark.join(row) for row in [header, *rows]) + "\n"


FILES = {
    "bom and crlf.csv": lambda rows: "\ufeff" + as_csv(rows).replace("\n", "\r\n"),
    "semicolons.CSV": lambda rows: as_csv(rows, ";"),
    "tabs.tsv": lambda rows: as_csv(rows, "\t", ("Text", " LABEL")),
    "title.csv": lambda rows: "Reviews from March,\n\n" + as_csv(rows),
    "empty rows.csv": lambda rows: as_csv(rows).replace("\n", "\n,\n\n"),
    "quoted.csv": lambda rows: as_csv([(f'"{text}"', label.upper()) for text, label in rows]),
    "numbers.csv": lambda rows: as_csv([(text, "1.0" if label == "positive" else "0") for text, label in rows]),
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
        ("text\ncafé\n".encode("latin-1"), "not UTF-8"),
        (b"text,label\n", "no rows"),
    ],
)
def test_a_text_file_that_cannot_be_trusted_says_why(content, message, here):
    save_bert("model")
    Path("own.csv").write_bytes(content)
    assert message in refusal(*LOCAL, "data.path=own.csv")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_perplexity_equals_the_models_own_loss(dtype, here):
    model, text = save_gpt("model"), " ".join(sentences(40))
    Path("data/wikitext-2").mkdir(parents=True)
    Path("data/wikitext-2/wiki.test.raw").write_text(text)
    Path("data/wikitext-2/wiki.valid.raw").write_text(" ".join(sentences(20, 1)))
    quantlib_run(*LOCAL, "data.root=data", "lm.window=32", "eval.limit=3", f"dtype={dtype}", "format=hif8_quantile")
    windows = torch.tensor(tokenizer()(text).input_ids[:96]).view(3, 32)
    expected = math.exp(model(windows, labels=windows).loss.item())
    assert value("fp32", "perplexity") == pytest.approx(expected, rel=1e-5 if dtype == "float32" else 0.02)
    assert value("hif8_quantile", "kl") > 0 and json.loads(scores().protocol[0])["window"] == 32
    assert "64 positions" in refusal(*LOCAL, "data.root=data")


def test_finetuning_resumes_to_the_same_model_which_bert_then_uses(here, monkeypatch):
    save_bert("base", kind=transformers.BertModel)
    write_glue("SST-2", ["sentence\tlabel", *(f"{text}\t{int(text.startswith('good'))}" for text in sentences(40))])
    options = [
        "finetune.tasks=sst2",
        "finetune.base=base",
        "finetune.batch_size=8",
        "finetune.epochs=2",
        "data.root=data",
    ]

    def train(cache):
        monkeypatch.setenv("QUANTLIB_CACHE", cache)
        monkeypatch.setattr(sys, "argv", ["finetune", *options])
        monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
        cli.launch(finetune.finetune_all)
        return (finetuned_folder("sst2") / "model.safetensors").read_bytes()

    whole, steps, step = train("whole"), [], transformers.Trainer.training_step

    def interrupted(*args, **kwargs):
        steps.append(None)
        if len(steps) == 7:
            raise KeyboardInterrupt
        return step(*args, **kwargs)

    monkeypatch.setattr(transformers.Trainer, "training_step", interrupted)
    with pytest.raises(SystemExit, match="resume"):
        train("resumed")
    assert train("resumed") == whole and len(steps) == 11
    quantlib_run("model=bert", "glue.task=sst2", "data.root=data", "format=int8")
    assert "fine-tuned locally" in scores().checkpoint[0]


def test_a_checkpoints_own_code_is_never_run(here, monkeypatch):
    save_bert("model")
    Path("model/extra.py").write_text(f"open({str(here / 'ran')!r}, 'w')")
    config = json.loads(Path("model/config.json").read_text())
    config |= {"model_type": "extra", "auto_map": {"AutoConfig": "extra.Config"}}
    Path("model/config.json").write_text(json.dumps(config))
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    assert "custom code" in refusal(*LOCAL, "data=sample")
    assert not Path("ran").exists()


def test_a_state_dict_replaces_a_transformers_models_weights(here):
    model = save_bert("model")
    model.classifier.bias.data = torch.tensor([0.0, 99.0])
    torch.save(model.state_dict(), "tuned.pt")
    Path("own.csv").write_text(as_csv([(text, "positive") for text in sentences(12)]))
    quantlib_run(*LOCAL, "data.path=own.csv", "model.checkpoint=tuned.pt")
    assert value("fp32", "accuracy") == 100
