"""The texts and labels in a user's own file."""

import json
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from quantlib.recipes import several

from ..errors import listed
from .splits import Chat, Sample, Splits
from .textfile import JSON_SUFFIXES, Row, TextFile, Wanted, is_table, read_file, read_rows

_TEXT_COLUMNS = [
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "context"),
    ("text", "text_pair"),
    ("text",),
    ("sentence",),
    ("messages",),
]
_LABEL_COLUMNS = ("label", "labels", "gold_label")
_TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
_PLAIN_SUFFIXES = (".txt", ".raw", ".md", "")


def read_samples(cfg: DictConfig, path: Path, *, with_labels: bool) -> Splits:
    """A sample per row or line, all of them under `evaluation`."""
    file = _open(cfg, path)
    notes = _encoding_notes(file)
    if not _is_table(cfg, file):
        lines = [line.strip() for line in file.text.split("\n") if line.strip()]
        return Splits(path.name, [], [Sample((line,)) for line in lines], notes=notes)
    named_label = (str(cfg.data.label).lower(),) if with_labels and cfg.data.label is not None else ()
    rows, columns = _table(cfg, file, named_label)
    texts = [tuple(row[column].strip() for column in columns) for row in rows]
    if columns == ("messages",):
        texts = [(Chat(json.dumps([messages])),) for messages in _conversations(path, rows)]
    others = list(dict.fromkeys(column for row in rows for column in row if column and column not in columns))
    labels = _labels(path, rows, named_label or _LABEL_COLUMNS) if with_labels else []
    if labels:
        numbers = {name: number for number, name in enumerate(sorted(set(labels)))}
        samples = [Sample(text, numbers[label]) for text, label in zip(texts, labels, strict=True)]
        return Splits(path.name, [], samples, tuple(numbers), notes=notes)
    if with_labels and others:
        notes += (
            f"No labels were found in {path.name}, so there is no accuracy. "
            f"If one of its other columns ({listed(others, 8)}) holds them, set data.label=NAME.",
        )
    return Splits(path.name, [], [Sample(text) for text in texts], notes=notes)


def read_running_text(cfg: DictConfig, path: Path) -> tuple[str, tuple[str, ...]]:
    """The whole text, with the notes on how it was read. A table's rows become paragraphs."""
    file = _open(cfg, path)
    if not _is_table(cfg, file):
        return file.text, _encoding_notes(file)
    rows, columns = _table(cfg, file, ())
    if columns == ("messages",):
        return Chat(json.dumps(_conversations(path, rows))), _encoding_notes(file)
    paragraphs = [" ".join(row[column].strip() for column in columns) for row in rows]
    return "\n\n".join(paragraphs), _encoding_notes(file)


def _conversations(path: Path, rows: list[Row]) -> list[Any]:
    found = []
    for number, row in enumerate(rows, 1):
        try:
            found.append(messages := json.loads(row["messages"]))
            is_chat = bool(messages) and all("role" in message.keys() for message in messages)  # noqa: SIM118
        except (ValueError, TypeError, AttributeError):
            is_chat = False
        if not is_chat:
            raise ValueError(f'{path}: the messages of row {number} are not a list of {{"role": ..., "content": ...}}.')
    return found


def _open(cfg: DictConfig, path: Path) -> TextFile:
    if path.is_dir():
        raise ValueError(f"This model takes a text file, which {path} is not.")
    if path.suffix.lower() not in _TABLE_SUFFIXES + _PLAIN_SUFFIXES and not cfg.data.text:
        raise ValueError(f"{path} is not a CSV, TSV, JSONL or .txt file.")
    file = read_file(path)
    if not file.text.strip():
        raise ValueError(f"{path} is empty.")
    return file


def _encoding_notes(file: TextFile) -> tuple[str, ...]:
    if file.encoding.startswith("utf"):
        return ()
    return (f"{file.path.name} was read as {file.encoding}. If it is in another encoding, save it as UTF-8.",)


def _is_table(cfg: DictConfig, file: TextFile) -> bool:
    if file.path.suffix.lower() in _TABLE_SUFFIXES or cfg.data.text:
        return True
    return is_table(file, _TEXT_COLUMNS)


def _table(cfg: DictConfig, file: TextFile, named_label: tuple[str, ...]) -> tuple[list[Row], tuple[str, ...]]:
    """The rows, and the one or two columns that hold the text."""
    choices: Wanted = _TEXT_COLUMNS
    if cfg.data.text:
        choices = [[str(column).lower() for column in several(cfg.data.text)]]
        if len(choices[0]) > 2:
            raise ValueError("data.text names one column, or two for pairs of texts.")
    rows = read_rows(file, [(*columns, *named_label) for columns in choices])
    for columns in choices:
        if all(row.keys() >= set(columns) for row in rows):
            if not any(row[columns[0]].strip() for row in rows):
                raise ValueError(
                    f"The column {columns[0]!r} of {file.path} is empty. Name another with data.text=NAME."
                )
            return rows, tuple(columns)
    raise ValueError(f"The rows of {file.path} do not all have the same text keys.")


def _labels(path: Path, rows: list[Row], columns: tuple[str, ...]) -> list[str]:
    """Those in the first of `columns` that has any. A test split has none: its labels are blank, or all -1."""
    for column in columns:
        labels = [row.get(column, "").strip().lower() for row in rows]
        if set(labels) in ({""}, {"-1"}):
            continue
        if "" in labels:
            raise ValueError(f"{path}: row {labels.index('') + 1} has no {column}, but others do.")
        return labels
    return []
