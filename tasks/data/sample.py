"""The embedded sample: photos that scikit-image ships, and sentences written for this project. It has no labels."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from omegaconf import DictConfig

from .splits import Sample, Splits

_CALIBRATION_PHOTOS = (
    "motorcycle_left.png",
    "rocket.jpg",
    "hubble_deep_field.jpg",
    "coins.png",
    "grass.png",
    "ihc.png",
)
_EVALUATION_PHOTOS = (
    "astronaut.png",
    "coffee.png",
    "chelsea.png",
    "gravel.png",
    "camera.png",
    "clock_motion.png",
    "brick.png",
    "retina.jpg",
)
_VIEWS = 8  # of each photo: the whole of it, and crops
_DENSE_PHOTOS = 2  # for each split, since detectors and segmenters take seconds a photo on a CPU


def _photo(name: str) -> Path:
    spec = find_spec("skimage")
    assert spec and spec.origin
    return Path(spec.origin).parent / "data" / name


def read(cfg: DictConfig, task: str, calibration: Sequence[Sample] = ()) -> Splits:
    embedded, evaluation = _halves(task)
    calibration = calibration or embedded[: cfg.calibration.samples]
    return Splits("sample", list(calibration), evaluation[: cfg.eval.limit])


def _halves(task: str) -> list[list[Sample]]:
    """The samples to calibrate on, then those to evaluate on."""
    sentences = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
    halves = sentences[::2], sentences[1::2]
    if task == "perplexity":
        return [[Sample(" ".join(half))] for half in halves]
    if task == "text":
        return [[Sample((sentence,)) for sentence in half] for half in halves]
    photos = _CALIBRATION_PHOTOS, _EVALUATION_PHOTOS
    if task != "classification":
        return [[Sample(_photo(name)) for name in names[:_DENSE_PHOTOS]] for names in photos]
    return [[Sample(_photo(name), view=view) for view in range(_VIEWS) for name in names] for names in photos]
