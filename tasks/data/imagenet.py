"""ImageNet, from class folders or from the hub."""

import tempfile
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ..cache import cache_folder
from ..errors import Unavailable, first_line
from .folders import find, list_images
from .hub import from_hub
from .splits import Sample, Splits, draw_evaluation

_SHUFFLE_BUFFER = 2000


def read(cfg: DictConfig, root: str | None, calibration: Sequence[Sample] = ()) -> Splits:
    validation = list_images(find(root, "imagenet", "val") if root else _validation_from_hub())
    classes = validation.class_names()
    if not classes:
        raise ValueError(
            f"{validation.folder} has no labels: sort its images into a folder per class, such as n01440764/."
        )
    if not calibration:
        training = find(root, "imagenet", "train") if root else _training_from_hub(cfg.calibration.samples, cfg.seed)
        calibration = list_images(training).calibration(cfg)
    return Splits("imagenet", list(calibration), draw_evaluation(validation.labelled_samples(), cfg), classes)


def _validation_from_hub() -> Path:
    """All of it, since a stream's first rows are no random subset."""
    folder = cache_folder() / "imagenet" / "validation"
    if not folder.exists():
        _copy(_stream("validation"), folder)
    return folder


def _training_from_hub(count: int, seed: int) -> Path:
    folder = cache_folder() / "imagenet" / f"train-{count}-{seed}"
    if not folder.exists():
        _copy(islice(_stream("train").shuffle(seed=seed, buffer_size=_SHUFFLE_BUFFER), count), folder)
    return folder


def _stream(split: str) -> Any:
    """Loading a split in the usual way would download the whole training set."""
    import datasets

    stream = from_hub("ILSVRC/imagenet-1k", split=split, streaming=True)
    return stream.cast_column("image", datasets.Image(decode=False))


def _copy(rows: Iterable[dict[str, Any]], folder: Path) -> None:
    """Into a folder per synset. `folder` appears only once it is whole."""
    from timm.data import ImageNetInfo
    from tqdm import tqdm

    synsets = ImageNetInfo().label_names()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        try:
            for index, row in enumerate(tqdm(rows, f"ImageNet {folder.name}", leave=False, disable=None)):
                path = draft / synsets[row["label"]] / f"{index:07}.jpg"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(row["image"]["bytes"])
        except ConnectionError as error:
            raise Unavailable(f"Cannot read ImageNet from the Hugging Face hub: {first_line(error)}") from error
        if not folder.exists():  # another run may have been quicker
            draft.rename(folder)
