"""Decode images as people have them."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


def open_image(path: Path, *, upright: bool = False, view: int = 0) -> Image.Image:
    """In RGB, whatever the file's mode and name. `upright` follows EXIF rotation, which benchmarks ignore."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored) if upright else stored
        if _is_deep(image):  # convert() would clip its values to 0..255
            image = Image.fromarray(_as_bytes(np.asarray(image), stored))
        return _cropped(image.convert("RGB"), view) if view else image.convert("RGB")


def _cropped(image: Image.Image, view: int) -> Image.Image:
    """A square of from half to all of the short side. `view` decides its size and place."""
    chance = random.Random(view)
    side = min(image.size) * chance.uniform(0.5, 1)
    left, top = ((length - side) * chance.random() for length in image.size)
    return image.crop((left, top, left + side, top + side))


def size_of(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        return image.size


def check_images(paths: Iterable[Path]) -> None:
    """Find before any long work what a header can tell, and the range of images with more than 8 bits."""
    for path in paths:
        with _opened(path) as image:
            if _is_deep(image):
                _as_bytes(np.asarray(image), image)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot decode {path}: {error}") from error


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _as_bytes(values: np.ndarray, stored: Image.Image) -> np.ndarray:
    """Only 16-bit files state which value is white. For the others it is 1 or 255, where the values say which."""
    low, high = values.min(), values.max()
    is_float = stored.mode == "F"
    is_16_bit = stored.mode.startswith("I;16") or (stored.format == "PPM" and not is_float)
    if is_16_bit:
        if low >= 0 and not 0 < high < 256:  # which would be wholly black
            return (values >> 8).astype(np.uint8)
    elif is_float and low >= 0 and high <= 1:
        return (255 * values).round().astype(np.uint8)
    elif low >= 0 and high <= 255 and (values % 1 == 0).all():
        return values.astype(np.uint8)
    raise ValueError(f"its values run from {low:g} to {high:g}, so white is unknown. Save it with 8 bits a channel.")
