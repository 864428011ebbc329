"""ImageNet, from class folders or from the hub."""

import tempfile
from itertools import islice
from pathlib import Path

from omegaconf import DictConfig

from ..cache import cache_folder
from ..errors import Unavailable, first_line
from .splits import Sample, Splits, draw_calibration, draw_evaluation, find, from_hub, images_in, labelled_images

_SHUFFLE_BUFFER = 2000


def read(cfg: DictConfig, root: str | None) -> Splits:
    if root is None:
        validation = _copy_from_hub("validation", cfg.eval.limit, None)
        training = _copy_from_hub("train", cfg.calibration.samples, cfg.seed)
    else:
        validation, training = find(root, "imagenet", "val"), find(root, "imagenet", "train")
    evaluation, classes = labelled_images(validation)
    if not classes:
        raise ValueError(f"{validation} has no labels: sort its images into a folder per class, such as n01440764/.")
    calibration = [Sample(path) for path in draw_calibration(images_in(training), cfg)]
    return Splits("imagenet", calibration, draw_evaluation(evaluation, cfg), classes)


def _copy_from_hub(split: str, count: int | None, seed: int | None) -> Path:
    """Stream only what is needed, since loading a split downloads the whole training set."""
    folder = cache_folder() / "imagenet" / f"{split}-{count}-{seed}"
    if folder.exists():
        return folder
    import datasets
    from tqdm import tqdm

    stream = from_hub("ILSVRC/imagenet-1k", split=split, streaming=True).cast_column(
        "image", datasets.Image(decode=False)
    )
    rows = islice(stream if seed is None else stream.shuffle(seed=seed, buffer_size=_SHUFFLE_BUFFER), count)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        try:
            for index, row in enumerate(tqdm(rows, f"ImageNet {split}", count, leave=False, disable=None)):
                (class_folder := Path(scratch, "whole", str(row["label"]))).mkdir(parents=True, exist_ok=True)
                (class_folder / f"{index:07}.jpg").write_bytes(row["image"]["bytes"])
        except ConnectionError as error:
            raise Unavailable(f"Cannot read ImageNet from the Hugging Face hub: {first_line(error)}") from error
        if not folder.exists():
            Path(scratch, "whole").rename(folder)
    return folder
