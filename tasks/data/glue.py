"""GLUE, from its TSV files or from the hub."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from quantlib.errors import unknown

from .folders import find
from .hub import from_hub
from .splits import Sample, Splits, draw_calibration, draw_evaluation
from .textfile import read_file, read_rows


@dataclass(frozen=True)
class GlueTask:
    folder: str
    text_columns: tuple[str, ...]
    label_column: str
    class_names: tuple[str, ...]  # in the hub's order; none for regression
    metrics: tuple[str, ...] = ("accuracy",)
    header: tuple[str, ...] = ()  # for a file that has none
    parts: tuple[str, ...] = ("",)


LENGTH = 128  # the tokens of a text that published scores keep
_PAIR = ("sentence1", "sentence2")
_ENTAILMENT = ("entailment", "not_entailment")
TASKS = {
    "cola": GlueTask(
        "CoLA",
        ("sentence",),
        "label",
        ("unacceptable", "acceptable"),
        ("matthews",),
        header=("source", "label", "note", "sentence"),
    ),
    "sst2": GlueTask("SST-2", ("sentence",), "label", ("negative", "positive")),
    "mrpc": GlueTask(
        "MRPC", ("#1 string", "#2 string"), "quality", ("not_equivalent", "equivalent"), ("accuracy", "f1")
    ),
    "stsb": GlueTask("STS-B", _PAIR, "score", (), ("pearson", "spearman")),
    "qqp": GlueTask(
        "QQP", ("question1", "question2"), "is_duplicate", ("not_duplicate", "duplicate"), ("accuracy", "f1")
    ),
    "mnli": GlueTask(
        "MNLI", _PAIR, "gold_label", ("entailment", "neutral", "contradiction"), parts=("matched", "mismatched")
    ),
    "qnli": GlueTask("QNLI", ("question", "sentence"), "label", _ENTAILMENT),
    "rte": GlueTask("RTE", _PAIR, "label", _ENTAILMENT),
}


def task_name(name: str) -> str:
    """The key in TASKS for a name as people write it, such as SST-2."""
    key = str(name).lower().replace("-", "")
    if key not in TASKS:
        raise unknown("GLUE task", name, TASKS)
    return key


def _parse_label(value: Any, task: GlueTask, source: object) -> float | int:
    text = str(value).strip().lower()
    if text in ("-1", "-1.0", ""):
        raise ValueError(
            f"{source} has rows without labels, as GLUE's test split does. Use the validation (dev) split."
        )
    if text in task.class_names:
        return task.class_names.index(text)
    try:
        number = float(text)
        if not task.class_names:
            return number
        return range(len(task.class_names)).index(number)  # type: ignore[arg-type]
    except ValueError:
        raise ValueError(f"{source} has the label {value!r}, which {task.folder} does not use.") from None


def _from_hub(name: str, part: str, training: bool) -> Iterator[Sample]:
    split = "train" if training else f"validation_{part}".rstrip("_")
    table = from_hub("nyu-mll/glue", name, split=split)
    columns = [column for column in table.column_names if column not in ("label", "idx")]
    for row in table.to_list():
        yield Sample(tuple(row[column] for column in columns), _parse_label(row["label"], TASKS[name], split), part)


def _from_file(task: GlueTask, root: str, part: str, training: bool) -> Iterator[Sample]:
    split = "train" if training else f"dev_{part}".rstrip("_")
    path = find(root, "glue", task.folder, f"{split}.tsv")
    # The test split's files have the text columns alone.
    for row in read_rows(read_file(path), [task.text_columns], header=task.header, literal_quotes=True):
        label = _parse_label(row.get(task.label_column, ""), task, path)
        yield Sample(tuple(row[column] for column in task.text_columns), label, part)


def read_split(name: str, root: str | None, *, training: bool) -> list[Sample]:
    """The training or validation rows, from under `root`, or from the hub if that is None."""
    task = TASKS[name]
    samples: list[Sample] = []
    for part in ("",) if training else task.parts:
        samples += _from_file(task, root, part, training) if root else _from_hub(name, part, training)
    return samples


def read(cfg: DictConfig, root: str | None, calibration: Sequence[Sample] = ()) -> Splits:
    name = task_name(cfg.glue.task)
    evaluation = draw_evaluation(read_split(name, root, training=False), cfg)
    calibration = calibration or draw_calibration(read_split(name, root, training=True), cfg)
    return Splits(f"glue/{name}", list(calibration), evaluation, TASKS[name].class_names)
