import json
from pathlib import Path

import torch

from ..runner_support import (
    LOCAL,
    as_csv,
    quantlib_run,
    refusal,
    save_bert,
    sentences,
    value,
)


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


def test_a_folder_with_weights_in_torchs_old_format(here):
    model = save_bert("model")
    Path("own.txt").write_text("\n".join(sentences(12)))
    quantlib_run(*LOCAL, "data.path=own.txt", "output=new")
    Path("model/model.safetensors").unlink()
    torch.save(model.state_dict(), "model/pytorch_model.bin", _use_new_zipfile_serialization=False)
    quantlib_run(*LOCAL, "data.path=own.txt")
    assert value("int8", "kl") == value("int8", "kl", "new")
