"""COCO 2017 in its download layout."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ..errors import first_line
from .boxes import Annotation
from .folders import find, list_images
from .splits import Sample, Splits, draw_evaluation
from .textfile import read_file

# Ten of the ids up to 90 were never annotated.
CATEGORY_IDS = tuple(id_ for id_ in range(1, 91) if id_ not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83))

# Three quarters of the file, and of the time to parse it.
_POLYGONS = re.compile(r'"segmentation":\s*\[[^"}]*\]')


def _parse(document: Any, folder: Path) -> tuple[list[Sample], tuple[str, ...]]:
    """The images by id, which is how pycocotools orders tied scores, and the name at each category id."""
    names = {category["id"]: category["name"] for category in document["categories"]}
    files = dict(sorted((image["id"], image["file_name"]) for image in document["images"]))
    objects: dict[int, list[Annotation]] = {id_: [] for id_ in files}
    for entry in document["annotations"]:
        if entry["image_id"] in objects and entry["category_id"] in names:
            left, top, width, height = entry["bbox"]
            objects[entry["image_id"]].append(
                (entry["category_id"], left, top, width, height, bool(entry.get("iscrowd")))
            )
    if not any(objects.values()):
        raise ValueError("it labels no objects")
    samples = [Sample(folder / name, tuple(objects[id_])) for id_, name in files.items()]
    return samples, tuple(names.get(id_, "") for id_ in range(max(names) + 1))


def read(cfg: DictConfig, root: str, calibration: Sequence[Sample] = ()) -> Splits:
    path, folder = find(root, "coco", "annotations", "instances_val2017.json"), find(root, "coco", "val2017")
    text = read_file(path).text
    try:
        samples, class_names = _parse(json.loads(_POLYGONS.sub('"segmentation": null', text)), folder)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise ValueError(f"Cannot read {path} as COCO annotations: {cause}.") from error
    evaluation = [samples[index] for index in sorted(draw_evaluation(range(len(samples)), cfg))]
    if missing := [sample.input for sample in evaluation if not sample.input.is_file()]:
        raise ValueError(f"{path} lists {missing[0]}, which is missing ({len(missing)} in all).")
    calibration = calibration or list_images(find(root, "coco", "train2017")).calibration(cfg)
    return Splits("coco", list(calibration), evaluation, class_names)
