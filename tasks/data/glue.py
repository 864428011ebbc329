"""GLUE, from its TSV files or from the hub."""

from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from quantlib.errors import unknown

from .splits import Sample, Splits, draw_calibration, draw_evaluation, find, from_hub
from .textfile import read_rows


@dataclass(frozen=True)
class GlueTask:
    folder: str
    text_columns: tuple[str, ...]
    label_column: str
    class_names: tuple[str, ...]  # in the hub's order; none for regression
    metrics: tuple[str, ...] = ("accuracy",)
    header: tuple[str, ...] = ()  # for a file that has none
    parts: tuple[str, ...] = ("",)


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
        return list(range(len(task.class_names))).index(float(text)) if task.class_names else float(text)  # type: ignore[arg-type]
    except ValueError:
        raise ValueError(f"{source} has the label {value!r}, which {task.folder} does not use.") from None


def read_split(name: str, root: str | None, *, training: bool) -> list[Sample]:
    """The training or validation rows, from under `root`, or from the hub if that is None."""
    task, samples = TASKS[name], []
    for part in ("",) if training else task.parts:
        suffix = f"_{part}" if part else ""
        source: object
        if root is None:
            source = split = "train" if training else f"validation{suffix}"
            table = from_hub("nyu-mll/glue", name, split=split)
            rows, label_column = table.to_list(), "label"
            text_columns = tuple(column for column in table.column_names if column not in ("label", "idx"))
        else:
            source = path = find(root, "glue", task.folder, "train.tsv" if training else f"dev{suffix}.tsv")
            text_columns, label_column = task.text_columns, task.label_column
            # The test split's files have the text columns alone.
            rows = read_rows(path, [text_columns], header=task.header, literal_quotes=True)
        for row in rows:
            label = _parse_label(row.get(label_column, ""), task, source)
            samples.append(Sample(tuple(row[column] for column in text_columns), label, part))
    return samples


def read(cfg: DictConfig, root: str | None) -> Splits:
    name = task_name(cfg.glue.task)
    evaluation = draw_evaluation(read_split(name, root, training=False), cfg)
    calibration = draw_calibration(read_split(name, root, training=True), cfg)
    return Splits(f"glue/{name}", calibration, evaluation, TASKS[name].class_names)
