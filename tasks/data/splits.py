"""What every reader returns: samples to calibrate on and samples to evaluate on."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import DictConfig

from ..errors import Unavailable

T = TypeVar("T")
IMAGE_SUFFIXES = {".jpeg", ".jpg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".jfif", ".avif", ".heic"}


@dataclass(frozen=True)
class Sample:
    """Plain data only, since the result store hashes it. A Path stands for its file's name, size and time."""

    input: Any  # an image's path, or a tuple of texts
    label: Any = None
    part: str = ""  # the piece of the split that is scored apart, such as MNLI's "mismatched"


@dataclass(frozen=True)
class Splits:
    name: str
    calibration: list[Sample]
    evaluation: list[Sample]
    class_names: tuple[str, ...] = ()

    @property
    def is_labelled(self) -> bool:
        return self.evaluation[0].label is not None


def stamp(path: Path) -> tuple[str, int, int]:
    """What tells one version of a file from another without reading it."""
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


def draw(items: Sequence[T], count: int | None, seed: int) -> list[T]:
    """A seeded random subset, or all there is. A smaller count gives a prefix of a larger one."""
    order = list(range(len(items)))
    random.Random(seed).shuffle(order)
    return [items[index] for index in order[:count]]


def draw_calibration(items: Sequence[T], cfg: DictConfig) -> list[T]:
    return draw(items, cfg.calibration.samples, cfg.seed)


def draw_evaluation(items: Sequence[T], cfg: DictConfig) -> list[T]:
    """Random, because files are often sorted by class; and the same for every seed, so that runs compare."""
    return list(items) if cfg.eval.limit is None else draw(items, cfg.eval.limit, 0)


def find(root: str | Path, *parts: str) -> Path:
    """The path under the data root, in any letter case."""
    path = Path(root).expanduser()
    for part in parts:
        others = sorted(path.iterdir()) if path.is_dir() and not (path / part).exists() else []
        path = next((other for other in others if other.name.lower() == part.lower()), path / part)
    if not path.exists():
        raise Unavailable(f"No data at {Path(root).joinpath(*parts)}.")
    return path


def list_images(folder: Path) -> list[Path]:
    """Images at any depth, through linked folders too, in a fixed order and without hidden files."""
    found = []
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            found.append(path)
        elif path.is_dir():
            found += list_images(path)
    return found


def images_in(folder: Path) -> list[Path]:
    if not (images := list_images(folder)):
        raise ValueError(f"{folder} has no images.")
    return images


def labelled_images(folder: Path) -> tuple[list[Sample], tuple[str, ...]]:
    """Each image with its class folder's number, and the folders' names. A flat folder gives no labels."""
    images = images_in(folder)
    loose = [path for path in images if path.parent == folder]
    if len(loose) == len(images):
        return [*map(Sample, images)], ()
    if loose:
        raise ValueError(f"{loose[0]} is in no class folder, unlike other images there. Move it into one, or away.")
    names = [path.parts[len(folder.parts)] for path in images]
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return [Sample(path, numbers[name]) for path, name in zip(images, names, strict=True)], tuple(numbers)


def from_hub(name: str, *args: Any, **options: Any) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, *args, **options)
    except OSError as error:
        raise Unavailable(f"Cannot read {name} from the Hugging Face hub ({type(error).__name__}).") from error
