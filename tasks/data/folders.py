"""Find the images in a folder, with the classes and splits that its subfolders stand for."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from omegaconf import DictConfig

from ..errors import Unavailable, listed
from .splits import Sample, draw_calibration

# With some that Pillow needs a plugin for, so that such an image stops the run by name and is not left out.
_IMAGE_SUFFIXES = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|bmp|dib|webp|tiff?|gif|p[bgpnf]m|j2[kc]|jp[2fx]|tga|pcx|qoi|avif|hei[cf]|jxl|exr|dcm)$",
    re.IGNORECASE,
)
_SYSTEM_FILES = (".", "__MACOSX", "Thumbs.db", "desktop.ini")
_TRAINING = "train(?:ing)?"
_HELD_OUT = ("val(?:id(?:ation)?)?", "dev(?:elopment)?", "eval(?:uation)?", "test(?:ing)?", "holdout")  # best first


@dataclass
class Listing:
    """Names are strings relative to `folder`, since a Path for each of a million images takes seconds."""

    folder: Path
    images: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    def samples(self) -> list[Sample]:
        return [Sample(self.folder / name) for name in self.images]

    def calibration(self, cfg: DictConfig) -> list[Sample]:
        return [Sample(self.folder / name) for name in draw_calibration(self.images, cfg)]

    def class_names(self) -> tuple[str, ...]:
        """The subfolders that hold images, in the order in which torchvision's ImageFolder numbers them."""
        return tuple(sorted({name.partition("/")[0] for name in self.images if "/" in name}))

    def labelled_samples(self) -> list[Sample]:
        """Each image with its place in `class_names`. A flat folder gives no labels."""
        numbers = {name: number for number, name in enumerate(self.class_names())}
        if not numbers:
            return self.samples()
        if loose := [name for name in self.images if "/" not in name]:
            raise ValueError(
                f"{self.folder / loose[0]} is in no class folder, unlike other images there. Move it into one, or away."
            )
        return [Sample(self.folder / name, numbers[name.partition("/")[0]]) for name in self.images]

    def shared_subfolders(self) -> list[str]:
        """The folders that every class folder has, which suggests that those are the real classes."""
        inside: dict[str, set[str]] = {name: set() for name in self.class_names()}
        for parts in (name.split("/") for name in self.images):
            if len(parts) > 2:
                inside[parts[0]].add(parts[1])
        return sorted(set.intersection(*inside.values())) if inside else []

    def notes(self) -> list[str]:
        if not self.ignored:
            return []
        return [f"Ignored in {self.folder.name}, as not images or as repeating links: {listed(self.ignored, 3)}."]


def list_images(folder: Path) -> Listing:
    """Images at any depth, through linked folders too, in a fixed order and without hidden files."""
    listing = Listing(folder)
    _walk(listing, "", [folder.resolve()])
    if not listing.images:
        raise ValueError(f"{folder} has no images.")
    return listing


def _walk(listing: Listing, prefix: str, trees: list[Path]) -> None:
    """`trees` are the real folders that are being listed whole. A link into one, or above one, would repeat images."""
    with os.scandir(listing.folder / prefix) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        name = prefix + entry.name
        if entry.name.startswith(_SYSTEM_FILES):
            continue
        if not entry.is_dir():
            kind = listing.images if _IMAGE_SUFFIXES.search(entry.name) else listing.ignored
            kind.append(name)
            continue
        if entry.is_symlink():
            target = Path(entry.path).resolve()
            if any(overlap(target, tree) for tree in trees):
                listing.ignored.append(name)
                continue
            trees.append(target)
        _walk(listing, f"{name}/", trees)


def overlap(first: Path, second: Path) -> bool:
    """Whether one of two resolved paths is the other, or holds it."""
    return first.parts[: len(second.parts)] == second.parts[: len(first.parts)]


def split_folders(folder: Path) -> tuple[Path, Path | None]:
    """The folder to evaluate on, and the one of training images if `folder` is divided into splits."""
    children = sorted(child for child in folder.iterdir() if child.is_dir())
    children = [child for child in children if not child.name.startswith(_SYSTEM_FILES)]
    training = _named_for(_TRAINING, children)
    held_out = [found for role in _HELD_OUT for found in _named_for(role, children).items()]
    # A pair must differ in that word alone, as bullet_train and test_tube are classes.
    for pattern, child in held_out:
        if pattern in training:
            return child, training[pattern]
    splits = [child for _, child in held_out] + list(training.values())
    are_bare_words = not any(pattern for pattern, _ in [*held_out, *training.items()])
    if splits and are_bare_words and set(splits) == set(children):
        return splits[0], None
    return folder, None


def _named_for(role: str, folders: list[Path]) -> dict[str, Path]:
    """The folders whose names have the word `role`, each under the other words of its name."""
    found = {}
    for folder in folders:
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+|[^\W_]+", folder.name)]
        others = [word for word in words if not re.fullmatch(role, word)]
        if others != words:
            found[" ".join(others)] = folder
    return found


def find(root: str | Path, *parts: str) -> Path:
    """The path under the data root, in any letter case."""
    path = Path(root).expanduser()
    for part in parts:
        path = _child(path, part)
    if not path.exists():
        raise Unavailable(f"No data at {Path(root).joinpath(*parts)}.")
    return path


def _child(folder: Path, name: str) -> Path:
    if folder.is_dir() and not (folder / name).exists():
        for child in sorted(folder.iterdir()):
            if child.name.lower() == name.lower():
                return child
    return folder / name
