"""Zero-shot questions for a language model. lm-eval writes the prompts and marks the answers."""

import io
import json
import logging
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from quantlib.errors import unknown
from quantlib.evaluation.intervals import Scores

from .data.splits import Sample, draw
from .errors import Unavailable, first_line, missing_extra
from .language import Perplexity
from .task import Outcome, Task, column

_KINDS = ("multiple_choice", "loglikelihood")
_CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{query | trim}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
_CLOZE = {
    "output_type": "loglikelihood",
    "doc_to_text": "context",
    "doc_to_target": " {{continuation}}",
    "metric_list": [{"metric": "acc"}],
}
Request = tuple[list[int], int]  # the tokens of a prompt and an answer, and where the answer starts


def load_questions(cfg: DictConfig) -> dict[str, Any]:
    """Each of `lm.tasks` by name. A name or a task file may stand for several."""
    if find_spec("lm_eval") is None:
        raise missing_extra("lm.tasks", "lm-eval")
    from lm_eval.tasks import TaskManager

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    wanted = [str(Path(own).expanduser()) if str(own).endswith((".yaml", ".yml")) else str(own) for own in cfg.lm.tasks]
    specs = [_from_data_root(name, cfg.data.root) or name for name in wanted]
    names = [own for own in specs if isinstance(own, str) and not Path(own).is_file()]
    manager = TaskManager(include_defaults=bool(names))  # listing them takes seconds
    for name in set(names) - set(manager.all_tasks):
        raise unknown("lm-eval task or task file", name, manager.all_tasks)
    try:
        found = manager.load(specs)["tasks"]
    except Exception as error:  # of the hub's client, of datasets, or of the task's own file
        raise Unavailable(f"Cannot load lm.tasks={', '.join(wanted)}: {first_line(error)}") from error
    for name, task in found.items():
        if task.OUTPUT_TYPE not in _KINDS:
            raise ValueError(f"lm.tasks takes tasks that rank given answers, and {name} is {task.OUTPUT_TYPE}.")
    return found


def _from_data_root(name: str, root: str | None) -> dict[str, Any] | None:
    """The task for a local copy of a set, with lm-eval's prompt."""
    if not (root and (path := Path(root, "zero-shot", f"{name}.jsonl").expanduser()).is_file()):
        return None
    with path.open(encoding="utf-8-sig") as file:
        kind = _CHOICE if "choices" in json.loads(next(filter(str.strip, file), "{}")) else _CLOZE
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(path)}}, "test_split": "test"}
    return {"task": name, **source, **kind}


def _request(tokenizer: Any, longest: int, prompt: str, answer: str) -> Request:
    """As in lm-eval: the two are tokenized as one, a prompt's last spaces go to the answer, and its start is cut."""
    tokens = tokenizer(prompt + answer, verbose=False).input_ids
    start = len(tokenizer(prompt.rstrip(), verbose=False).input_ids)
    if not start:
        tokens, start = [tokenizer.bos_token_id or tokenizer.eos_token_id, *tokens], 1
    cut = min(max(len(tokens) - longest - 1, 0), start - 1)
    return tokens[cut:], start - cut


def _stack(samples: list[Sample]) -> dict[str, Any]:
    """Padding comes last, where no earlier token sees it. Answers of one token share their prompt's row."""
    requests = [request for sample in samples for request in sample.input]
    rows = list(dict.fromkeys(tuple(tokens[:-1]) for tokens, _ in requests))
    padded = nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True)
    answers = [(rows.index(tuple(tokens[:-1])), start - 1, tokens[start:]) for tokens, start in requests]
    return {"tokens": padded, "answers": answers}


class ZeroShot(Task):
    """A sample is a question, with a request for each of its answers."""

    decodes_images = False

    def __init__(self, language: Perplexity, name: str, questions: Any) -> None:
        vars(self).update(vars(language))
        self._questions, self.prepare = questions, _stack
        self._tokens_at_once = 1024 if self.device.type == "cpu" else 4096
        questions.set_fewshot_seed(1234)
        chosen = draw(list(range(len(questions.eval_docs))), self.cfg.lm.questions or len(questions.eval_docs), 0)
        with redirect_stderr(io.StringIO()):  # its progress bar cannot be turned off
            questions.build_all_requests(samples=sorted(chosen))
        encode = partial(_request, language.tokenizer, language.longest)
        by_question = ([*own] for _, own in groupby(questions.instances, lambda instance: instance.doc_id))
        samples = [Sample([encode(*instance.args) for instance in own], own[0].doc) for own in by_question]
        self.splits = replace(language.splits, name=name, evaluation=samples)

    def groups(self, samples: list[Sample]) -> list[list[int]]:
        """Questions of like length go together."""
        lengths = [max(len(tokens) for tokens, _ in sample.input) for sample in samples]
        groups, rows = list[list[int]](), 0
        for index in sorted(range(len(samples)), key=lengths.__getitem__):
            rows += len(samples[index].input)
            if not groups or rows * lengths[index] > self._tokens_at_once:
                groups.append([])
                rows = len(samples[index].input)
            groups[-1].append(index)
        return groups

    def predict(self, model: nn.Module, batch: Any) -> list[tuple[float, bool]]:
        """Each answer's log-likelihood, and whether it is what the model would write."""
        skipped = min(start for _, start, _ in batch["answers"])
        length = batch["tokens"].shape[1]
        logits = model(input_ids=batch["tokens"], use_cache=False, logits_to_keep=length - skipped).logits
        skipped = length - logits.shape[1]  # some models give them all regardless
        return [_marked(logits[row, start - skipped :][: len(own)], own) for row, start, own in batch["answers"]]

    def outcomes(self, samples: list[Sample], batch: Any, output: Any, reference: Any) -> list[Outcome]:
        outcomes, start = [], 0
        for sample in samples:
            answers = slice(start, start := start + len(sample.input))
            marks = self._questions.process_results(sample.label, output[answers])
            accuracies = {name: float(mark) for name, mark in marks.items() if name.startswith("acc")}
            outcomes.append(accuracies | {"flips": _answer(output[answers]) != _answer(reference[answers])})
        return outcomes

    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        return {name: 100 * (counts @ column(outcomes, name)) / counts.sum(1) for name in outcomes[0]}


def _marked(logits: Tensor, tokens: list[int]) -> tuple[float, bool]:
    targets = torch.tensor(tokens, device=logits.device, dtype=torch.long)
    loss = nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
    return -float(loss), logits.argmax(1).equal(targets)


def _answer(marked: list[tuple[float, bool]]) -> int:
    """The likeliest choice. With no choice, whether the one answer would be written."""
    return int(np.argmax([likelihood for likelihood, _ in marked])) if len(marked) > 1 else marked[0][1]
