import sys

import pytest
import transformers

from quantlib_tasks.cache import finetuned_folder
from quantlib_tasks.cli import finetune

from ..runner_support import (
    quantlib_run,
    save_bert,
    scores,
    sentences,
    write_glue,
)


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
        finetune.launch(finetune.finetune_all)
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
