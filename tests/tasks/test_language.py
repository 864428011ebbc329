import json
import math
from pathlib import Path

import pytest
import torch

from quantlib_tasks.data.wikitext import with_blank_lines

from .runner_support import (
    LOCAL,
    quantlib_run,
    refusal,
    save_gpt,
    scores,
    sentences,
    tokenizer,
    value,
)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_perplexity_equals_the_models_own_loss(dtype, here):
    model, text = save_gpt("model"), " ".join(sentences(40))
    Path("data/wikitext-2").mkdir(parents=True)
    Path("data/wikitext-2/wiki.test.raw").write_text(text)
    Path("data/wikitext-2/wiki.valid.raw").write_text(" ".join(sentences(20, 1)))
    quantlib_run(*LOCAL, "data.root=data", "lm.window=32", "eval.limit=3", f"dtype={dtype}", "format=hif8_quantile")
    windows = torch.tensor(tokenizer()(text).input_ids[1:94]).view(3, 31)
    windows = torch.nn.functional.pad(windows, (1, 0), value=tokenizer().cls_token_id)  # each opens as a text does
    expected = math.exp(model(windows, labels=windows).loss.item())
    assert value("fp32", "perplexity") == pytest.approx(expected, rel=1e-5 if dtype == "float32" else 0.02)
    assert value("hif8_quantile", "kl") > 0 and json.loads(scores().protocol[0])["window"] == 32
    assert "64 positions" in refusal(*LOCAL, "data.root=data")


def test_blank_lines_give_the_text_that_papers_join_from_the_hubs_rows():
    rows = ["", " = Title = \n", "", " A sentence . \n", " Another . \n", ""]
    assert with_blank_lines("".join(row or " \n" for row in rows)) == "\n\n".join(rows)


def test_the_result_says_that_the_head_stays_in_float(here, capsys):
    save_gpt("model")
    quantlib_run(*LOCAL, "data=sample", "format=nvfp4")
    assert "leaves lm_head in float" in capsys.readouterr().out and "lm_head" in scores().notes.iloc[-1]
