"""Language models from the command line: block by block, exported, and asked questions."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import quantlib as ql
from quantlib.plan import schema
from quantlib.sequential import Stages

from ..quantlib.support import language_model
from .runner_support import WORDS, quantlib_run, refusal, scores, sentences, tokenizer, value

MODEL = ["model=hf", "model.name=model", "data.path=text.txt", "lm.window=16", "lm.samples=3", "lm.limit=3"]
MODEL += ["eval.resamples=50", "sensitivity.samples=0"]


def save(layout="llama"):
    model = language_model(layout, blocks=3)[0]
    model.to(torch.bfloat16).save_pretrained("model", max_shard_size="40KB")
    tokenizer().save_pretrained("model")
    Path("text.txt").write_text("\n".join(sentences(200)))


def plans(output):
    return [ql.Plan.load(path) for path in sorted(Path(output, "plans").glob("*.json"))]


@pytest.mark.parametrize("layout", ["llama", "qwen3", "gemma3_text", "gpt2", "mixtral"])
def test_streamed_shards_give_the_same_plans_and_scores(layout, here, monkeypatch):
    save(layout)
    monkeypatch.setattr(schema, "_FILE_BYTES", 1000)
    for on in ("false", "true"):
        quantlib_run(*MODEL, "formats=[auto,w4a16]", f"lm.by_block={on}", f"output={on}")
    for whole, streamed in zip(plans("false"), plans("true"), strict=True):
        assert {site.layer for site in whole.sites} == {site.layer for site in streamed.sites}
        assert whole == streamed or layout == "mixtral"  # whose experts may come in another order
    whole, streamed = (scores(on, "comparison") for on in ("false", "true"))
    assert whole.equals(streamed) and whole.kl[1] > 0
    assert {path.suffix for path in Path("true/progress").iterdir()} <= {".lock"}


@pytest.mark.parametrize("loads", [2, 7, 10])  # while choosing, running FP32, and running the quantized model
def test_a_killed_run_goes_on_at_the_block_where_it_stopped(loads, here, monkeypatch):
    save()
    arguments, stage, loaded = [*MODEL, "format=w4a16", "lm.by_block=true"], Stages.float_stage, []
    quantlib_run(*arguments, "output=unbroken")

    def counted(self, index, folder):
        loaded.append(index)
        if len(loaded) == loads + 1:
            raise KeyboardInterrupt
        return stage(self, index, folder)

    monkeypatch.setattr(Stages, "float_stage", counted)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        quantlib_run(*arguments)
    quantlib_run(*arguments)
    assert sum(index < 3 for index in loaded) <= 3 * 3 + 1
    assert scores(name="comparison").equals(scores("unbroken", "comparison"))


def test_a_streamed_export_equals_a_whole_one_and_scores_as_reported(here):
    pytest.importorskip("compressed_tensors")
    save("qwen3")
    for on in ("false", "true"):
        quantlib_run(*MODEL, "format=auto", "export=compressed_tensors", f"lm.by_block={on}", f"output={on}")
    folders = [next(Path(on, "models").iterdir()) for on in ("false", "true")]
    whole, streamed = (transformers.AutoModelForCausalLM.from_pretrained(own).state_dict() for own in folders)
    assert whole.keys() == streamed.keys() and all(x.float().equal(streamed[name].float()) for name, x in whole.items())
    assert whole["model.norm.weight"].dtype == torch.bfloat16
    assert transformers.AutoTokenizer.from_pretrained(folders[1])("good").input_ids == tokenizer()("good").input_ids


def test_an_export_that_cannot_be_made_is_refused_before_calibration(here, monkeypatch):
    pytest.importorskip("compressed_tensors")
    save("gpt2")
    monkeypatch.setattr(ql, "calibrate", lambda *_, **__: pytest.fail("it calibrated"))
    assert "Conv1D" in refusal(*MODEL, "format=fp8", "export=compressed_tensors")
    assert "no export but" in refusal(*MODEL, "format=fp8", "export=safetensors", "lm.by_block=true")


def write_task(name, kind="multiple_choice"):
    random = np.random.default_rng(0)
    rows = [
        {"question": text, "choices": [" ".join(random.choice(WORDS, size)) for size in (1, 1, 3)], "gold": number % 3}
        for number, text in enumerate(sentences(60))
    ]
    Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}}
    task |= {"test_split": "test", "output_type": kind, "doc_to_text": "question", "metric_list": [{"metric": "acc"}]}
    if kind == "multiple_choice":
        task |= {"doc_to_choice": "choices", "doc_to_target": "gold"}
    else:
        task |= {"doc_to_target": " {{choices[0]}}"}
    Path(f"{name}.yaml").write_text(json.dumps(task))


@pytest.mark.parametrize("by_block", ["false", "true"])
def test_zero_shot_scores_are_those_of_lm_eval(by_block, here, capsys):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM

    save()
    plain = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer().backend_tokenizer.from_str(tokenizer().backend_tokenizer.to_str()),
        eos_token="[SEP]",
    )
    plain.backend_tokenizer.post_processor = None
    plain.save_pretrained("model")
    write_task("choice")
    write_task("cloze", "loglikelihood")
    quantlib_run(*MODEL, "format=int3", "lm.tasks=[choice.yaml,cloze.yaml]", f"lm.by_block={by_block}")
    found = scores(name="zero_shot").set_index(["format", "task", "metric"])
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    manager, answers = lm_eval.tasks.TaskManager(include_defaults=False), []
    for label, own in {"fp32": model, "int3": ql.apply(model, plans("outputs")[0])}.items():
        oracle = HFLM(own, tokenizer=transformers.AutoTokenizer.from_pretrained("model"))
        theirs = lm_eval.simple_evaluate(oracle, tasks=["choice.yaml", "cloze.yaml"], task_manager=manager)
        for task in ("choice", "cloze"):
            assert found.value[label, task, "acc"] == pytest.approx(100 * theirs["results"][task]["acc,none"])
        answers.append([np.argmax([own[0] for own in row["filtered_resps"]]) for row in theirs["samples"]["choice"]])
    assert 0 < found.value["int3", "choice", "flips"] == pytest.approx(100 * np.not_equal(*answers).mean())
    assert "choice: acc on 60" in capsys.readouterr().out and value("fp32", "perplexity") > 1


def test_tasks_that_cannot_be_scored_are_refused_by_name(here):
    pytest.importorskip("lm_eval")
    save()
    write_task("essay", "generate_until")
    assert "essay is generate_until" in refusal(*MODEL, "lm.tasks=[essay.yaml]")
    assert "Did you mean piqa" in refusal(*MODEL, "lm.tasks=[piqaa]")
    assert "must be a list" in refusal(*MODEL, "lm.tasks=piqa")
