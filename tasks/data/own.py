"""A user's own image folder or text file, divided into samples to calibrate on and samples to evaluate on."""

import json
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from ..errors import listed
from .folders import Listing, list_images, overlap, split_folders
from .own_text import read_running_text, read_samples
from .splits import Chat, Sample, Splits, draw, draw_calibration, draw_evaluation

_OF_TEXTS = ("text", "text_features")


def read(cfg: DictConfig, task: str) -> Splits:
    path = Path(cfg.data.path).expanduser()
    if task == "perplexity":
        found = _running_text(cfg, path)
    elif task in _OF_TEXTS:
        samples = read_samples(cfg, path, with_labels=task == "text")
        found = _divided(cfg, path, samples, read_calibration(cfg, task, path))
    else:
        found = _images(cfg, task, path)
    return replace(found, name=f"own/{path.resolve().name}")


def read_calibration(cfg: DictConfig, task: str, evaluated: Path | None = None) -> list[Sample]:
    """The samples that `data.calibration_path` gives, if it is set."""
    if not cfg.data.calibration_path:
        return []
    path = Path(cfg.data.calibration_path).expanduser()
    if evaluated and overlap(path.resolve(), evaluated.resolve()):
        raise ValueError(
            "data.calibration_path is the evaluation data, or overlaps it. Leave it out to hold some samples apart."
        )
    if task == "perplexity":
        return [Sample(read_running_text(cfg, path)[0])]
    if task in _OF_TEXTS:
        return draw_calibration(read_samples(cfg, path, with_labels=False).evaluation, cfg)
    return list_images(_image_folder(path)).calibration(cfg)


def _divided(cfg: DictConfig, path: Path, found: Splits, calibration: list[Sample]) -> Splits:
    """With no `calibration`, up to half of the samples are held out for it."""
    evaluation = found.evaluation
    if not calibration:
        if len(evaluation) < 2:
            raise ValueError(f"{path} has one sample, but calibration and evaluation each need their own.")
        shuffled = draw(evaluation, None, 0)
        count = min(cfg.calibration.samples, len(shuffled) // 2)
        calibration = [Sample(sample.input) for sample in draw_calibration(shuffled[:count], cfg)]
        evaluation = shuffled[count:]
    return replace(found, calibration=calibration, evaluation=draw_evaluation(evaluation, cfg))


def _running_text(cfg: DictConfig, path: Path) -> Splits:
    text, notes = read_running_text(cfg, path)
    calibration = read_calibration(cfg, "perplexity", path)
    if not calibration:
        opening, text = _first_quarter_and_rest(text)
        calibration = [Sample(opening)]
    return Splits(path.name, calibration, [Sample(text, "next token")], notes=notes)


def _first_quarter_and_rest(text: str) -> tuple[str, str]:
    if isinstance(text, Chat):
        if len(chats := json.loads(text)) < 2:
            raise ValueError("The data has one conversation, but calibration and evaluation each need their own.")
        cut = max(len(chats) // 4, 1)
        return Chat(json.dumps(chats[:cut])), Chat(json.dumps(chats[cut:]))
    quarter = len(text) // 4
    cut = max(text.find(" ", quarter), quarter)  # some languages have no spaces
    return text[:cut], text[cut:]


def _images(cfg: DictConfig, task: str, path: Path) -> Splits:
    folder, training_folder = split_folders(_image_folder(path))
    listing = list_images(folder)
    notes = listing.notes()
    if folder != path:
        notes.append(f"The folders in {path.resolve().name} are splits, of which {folder.name} is evaluated.")
    calibration, training_classes = read_calibration(cfg, task, folder), tuple[str, ...]()
    if training_folder:
        training = list_images(training_folder)
        calibration, training_classes = calibration or training.calibration(cfg), training.class_names()
    if task == "classification":
        _check_depth(cfg, listing)
        found = Splits(path.name, [], listing.labelled_samples(), listing.class_names(), training_classes)
    else:
        found = Splits(path.name, [], listing.samples())
    return _divided(cfg, folder, replace(found, notes=tuple(notes)), calibration)


def _image_folder(path: Path) -> Path:
    if not path.is_dir():
        raise ValueError(f"This model takes a folder of images, which {path} is not.")
    return path


def _check_depth(cfg: DictConfig, listing: Listing) -> None:
    """Splits under names that we do not know must not pass for classes."""
    shared = listing.shared_subfolders()
    if len(shared) > 1 and not cfg.model.labels:
        raise ValueError(
            f"Each folder in {listing.folder} ({listed(listing.class_names())}) has the same folders inside "
            f"({listed(shared)}), so it is unclear which are the classes. Point data.path at one of the outer "
            "folders, or set model.labels if those are the classes."
        )
