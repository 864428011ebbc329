"""A user's own image folder or text file, with or without labels."""

from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from quantlib.recipes import several

from .splits import Sample, Splits, draw, draw_calibration, draw_evaluation, images_in, labelled_images
from .textfile import read_rows, read_text

_TEXT_COLUMNS = [
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text", "text_pair"),
    ("text",),
    ("sentence",),
]
_LABEL_COLUMNS = ("label", "labels", "gold_label")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")


def read(cfg: DictConfig, task: str) -> Splits:
    path = Path(cfg.data.path).expanduser()
    name = f"own/{path.resolve().name}"
    other = cfg.data.calibration_path and Path(cfg.data.calibration_path).expanduser()
    if path.is_dir():
        folders = {child.name.lower(): child for child in path.iterdir() if child.is_dir()}
        if "train" in folders and (
            held_out := [key for key in ("val", "valid", "validation", "test") if key in folders]
        ):
            path, other = folders[held_out[0]], other or folders["train"]
    if other and other.resolve() == path.resolve():
        raise ValueError("data.calibration_path is the evaluation data. Leave it out to hold some samples apart.")
    if task == "perplexity":
        return _running_text(cfg, name, path, other)
    evaluation, classes = _samples(cfg, task, path)
    if other:
        calibration = _samples(cfg, task, other, with_labels=False)[0]
    elif len(evaluation) < 2:
        raise ValueError(f"{path} has one sample, but calibration and evaluation each need their own.")
    else:
        shuffled, count = draw(evaluation, None, 0), min(cfg.calibration.samples, len(evaluation) // 2)
        calibration, evaluation = shuffled[:count], shuffled[count:]
    calibration = [replace(sample, label=None) for sample in draw_calibration(calibration, cfg)]
    return Splits(name, calibration, draw_evaluation(evaluation, cfg), classes)


def _samples(cfg: DictConfig, task: str, path: Path, with_labels: bool = True) -> tuple[list[Sample], tuple[str, ...]]:
    if path.is_dir() == (task in ("text", "perplexity")):
        raise ValueError(
            f"This model takes a {'text file' if path.is_dir() else 'folder of images'}, which {path} is not."
        )
    if path.is_dir():
        return (
            labelled_images(path) if task == "classification" and with_labels else ([*map(Sample, images_in(path))], ())
        )
    if path.suffix.lower() not in _TABLE_SUFFIXES and not cfg.data.text:
        if path.suffix.lower() not in (".txt", ".raw", ".md", ""):
            raise ValueError(f"{path} is not a CSV, TSV, JSONL or .txt file.")
        return [Sample((line.strip(),)) for line in read_text(path).split("\n") if line.strip()], ()
    wanted = [tuple(str(column).lower() for column in several(cfg.data.text))] if cfg.data.text else _TEXT_COLUMNS
    if len(wanted[0]) > 2:
        raise ValueError("data.text names one column, or two for pairs of texts.")
    named_label = () if cfg.data.label is None or not with_labels else (str(cfg.data.label).lower(),)
    rows = read_rows(path, [(*columns, *named_label) for columns in wanted])
    columns = next((columns for columns in wanted if all(set(columns) <= row.keys() for row in rows)), None)
    if columns is None:
        raise ValueError(f"The rows of {path} do not all have the same text keys.")
    texts = [tuple(row[column].strip() for column in columns) for row in rows]
    label = next((column for column in named_label or _LABEL_COLUMNS if any(column in row for row in rows)), "")
    values = [row.get(label, "").strip().lower() if label and with_labels else "" for row in rows]
    if not any(values) or set(values) == {"-1"}:
        return [*map(Sample, texts)], ()
    if not all(values):
        raise ValueError(f"{path}: row {values.index('') + 1} has no {label}, but others do.")
    numbers = {name: number for number, name in enumerate(sorted(set(values)))}
    return [Sample(text, numbers[value]) for text, value in zip(texts, values, strict=True)], tuple(numbers)


def _running_text(cfg: DictConfig, name: str, path: Path, other: Path | None) -> Splits:
    def whole(path: Path) -> str:
        samples = _samples(cfg, "perplexity", path, with_labels=False)[0]
        is_table = path.suffix.lower() in _TABLE_SUFFIXES or cfg.data.text
        return "\n\n".join(" ".join(sample.input) for sample in samples) if is_table else read_text(path)

    text = whole(path)
    cut = 0 if other else max(text.find(" ", len(text) // 4), 0)
    return Splits(name, [Sample(whole(other) if other else text[:cut])], [Sample(text[cut:], "next token")])
