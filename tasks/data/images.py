"""Decode images as people have them."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


def open_image(source: Path | bytes, *, upright: bool = False) -> Image.Image:
    """In RGB, whatever the file's mode and name. `upright` follows EXIF rotation, which benchmarks ignore."""
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as stored:
            image = ImageOps.exif_transpose(stored) if upright else stored
            if image.mode.startswith("I;16"):  # convert() would clip to 255
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot decode {source if isinstance(source, Path) else 'an image'}: {error}") from error
