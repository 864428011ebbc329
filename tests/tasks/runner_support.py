"""Tiny models and data on disk, and the command line run in this process."""

import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from scipy import stats
from sklearn import metrics
from torch import nn

from quantlib_tasks import cli

COLOURS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}
WORDS = ["good", "bad", "film", "plot", "very", "the"]
NET = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""


def quantlib_run(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["quantlib-run", *map(str, arguments)])
        patch.setenv("HYDRA_FULL_ERROR", "0")
        cli.main()


def refusal(*arguments):
    """The one line with which the runner gives up."""
    with pytest.raises(SystemExit) as exit:
        quantlib_run(*arguments)
    assert isinstance(exit.value.code, str) and "\n" not in exit.value.code
    return exit.value.code


def scores(output="outputs", name="results"):
    return pd.read_csv(Path(output, f"{name}.csv"))


def value(format, metric, output="outputs"):
    frame = scores(output)
    return frame[(frame.format == format) & (frame.metric == metric)].value.iloc[-1]


def write_photos(folder, count=6):
    random = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.clip(random.normal(colour, 25, (12, 12, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")


def colour_project():
    """In the current folder: a model that names an image's strongest colour, and its photos. Returns the arguments."""
    Path("colournet.py").write_text(NET)
    save_file({"0.weight": (torch.eye(3).flip(0) + 0.05 * torch.randn(3, 3))[:, :, None, None]}, "net.safetensors")
    write_photos(Path("photos"))
    return [
        "model=custom",
        "model._target_=colournet.build",
        "model.checkpoint=net.safetensors",
        "model.image.size=8",
        "data.path=photos",
        "eval.resamples=50",
    ]


def write_model_file(label, module="colournet"):
    shared = "task: classification\nlibrary: custom\nname: net\ncheckpoint: net.safetensors\nimage: {size: 8}\n"
    Path(f"{label}.yaml").write_text(f"{shared}label: {label}\n_target_: {module}.build\n")


@cache
def tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
        return transformers.BertTokenizerFast.from_pretrained(folder)


def save_bert(folder, names=("negative", "positive"), kind=transformers.BertForSequenceClassification):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, vocab_size=11, id2label=dict(enumerate(names)), initializer_range=0.5)
    torch.manual_seed(1)
    model = kind(config).eval()
    if kind is transformers.BertForSequenceClassification:  # so that it does not always say the same
        model.classifier.bias.data -= logits_of(model, sentences(20), sentences(20, 1)).mean(0)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def save_gpt(folder):
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 11, "n_positions": 64}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    )
    model.eval().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(1, 9))) for _ in range(count)]


@torch.no_grad()
def logits_of(model: nn.Module, *columns):
    """One sample at a time, with no padding."""
    return torch.cat([model(**tokenizer()(*texts, return_tensors="pt")).logits for texts in zip(*columns, strict=True)])


def numbers(output):
    return scores(output, "table2").drop(columns="select_seconds")


ORACLES = {
    "accuracy": metrics.accuracy_score,
    "f1": metrics.f1_score,
    "matthews": metrics.matthews_corrcoef,
    "pearson": lambda a, b: stats.pearsonr(a, b).statistic,
    "spearman": lambda a, b: stats.spearmanr(a, b).statistic,
}
LOCAL = ["model=hf", "model.name=model", "format=int8", "eval.resamples=20"]


def write_glue(folder, lines, splits=("train", "dev")):
    Path("data/glue", folder).mkdir(parents=True, exist_ok=True)
    for split in splits:
        Path("data/glue", folder, f"{split}.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")


def as_csv(rows, mark=",", header=("text", "label")):
    return "\n".join(mark.join(row) for row in [header, *rows]) + "\n"
