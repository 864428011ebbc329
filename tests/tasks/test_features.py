import json
from pathlib import Path

import pytest
import transformers as hf

from quantlib_tasks.engine.experiment import Experiment
from quantlib_tasks.engine.tasks import build_task

from .runner_support import (
    LOCAL,
    quantlib_run,
    refusal,
    save_bert,
    save_gpt,
    scores,
    sentences,
    tokenizer,
    value,
    write_photos,
)
from .vision_support import configure

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGES = SIZES | {"image_size": 16, "patch_size": 8}
T5 = {"vocab_size": 11, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}


def bert(kind, **options):
    return lambda: kind(hf.BertConfig(**SIZES, vocab_size=11, initializer_range=0.5), **options)


def t5(kind):
    return lambda: kind(hf.T5Config(**T5, decoder_start_token_id=0))


def clip():
    return hf.CLIPModel(hf.CLIPConfig(text_config=SIZES | {"vocab_size": 11}, vision_config=IMAGES, projection_dim=8))


@pytest.mark.parametrize(
    ("make", "data", "metric"),
    [
        (bert(hf.BertModel, add_pooling_layer=False), "own.txt", "cosine"),
        (bert(hf.BertForTokenClassification), "own.txt", "kl"),
        (bert(hf.BertForQuestionAnswering), "own.txt", "kl"),
        (bert(hf.BertForMultipleChoice), "own.txt", "output_error"),
        (t5(hf.T5ForConditionalGeneration), "own.txt", "kl"),
        (t5(hf.T5Model), "own.txt", "cosine"),
        (lambda: hf.ViTModel(hf.ViTConfig(**IMAGES)), "photos", "cosine"),
        (clip, "photos", "cosine"),
        (clip, "own.txt", "cosine"),
    ],
)
def test_any_head_is_held_to_fp32_whatever_the_padding(make, data, metric, here):
    (model := make()).save_pretrained("model")
    tokenizer().save_pretrained("model")
    if isinstance(model, hf.ViTModel | hf.CLIPModel):
        hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("model")
    Path("own.txt").write_text("\n".join(sentences(16)))
    write_photos(Path("photos"), 2)
    for size in (1, 8):
        quantlib_run(*LOCAL, f"data.path={data}", "format=int4", f"eval.batch_size={size}", f"output={size}")
    assert value("int4", metric, "1") != value("fp32", metric, "1")
    if not isinstance(model, hf.BertForMultipleChoice):  # whose mask has another shape, so calibration counts padding
        assert value("int4", "output_error", "8") == pytest.approx(value("int4", "output_error", "1"), rel=0.02)


@pytest.mark.parametrize("save", [save_gpt, save_bert])
def test_chats_go_through_the_models_template(save, here):
    save("model")
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "good"}] for text in sentences(12)]
    Path("own.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    command = [*LOCAL, "data.path=own.jsonl", *["lm.window=16"] * (save is save_gpt)]
    assert "no chat template" in refusal(*command)
    own = hf.AutoTokenizer.from_pretrained("model")
    own.chat_template = "[CLS]{% for message in messages %} {{ message.content }} [MASK]{% endfor %}"
    own.save_pretrained("model")
    quantlib_run(*command)
    task = build_task(Experiment.of(configure(*command)))
    batch = next(task.batches(task.splits.evaluation, [[0]]))
    text = own.decode((batch["input_ids"] if save is save_bert else batch)[0])
    assert "[MASK] good [MASK]" in text and "[CLS] [CLS]" not in text and "[UNK]" not in text
    assert scores().value.notna().all()
