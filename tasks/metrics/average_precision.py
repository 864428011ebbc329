"""COCO's box mAP for many resamples of one set of images.

pycocotools matches each image's detections once. Its accumulation would take seconds per resample, so that step is
done here, with each image weighted by how often it is drawn.
"""

import contextlib
import io
from collections.abc import Sequence
from typing import TypedDict

import numba
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from ..data.boxes import Annotation, Detections

_PROTOCOL = Params("bbox")
MAX_DETECTIONS: int = _PROTOCOL.maxDets[-1]  # per image and class
_THRESHOLDS = len(_PROTOCOL.iouThrs)
_THRESHOLD_BITS = 1 << np.arange(_THRESHOLDS)


class Matches(TypedDict):
    """One image's detections, with a bit per IoU threshold in `hits` and `ignored`."""

    scores: np.ndarray
    classes: np.ndarray
    hits: np.ndarray
    ignored: np.ndarray  # matched to a crowd, so neither right nor wrong
    objects: np.ndarray  # the class of each object to be found


def best(detections: Detections) -> Detections:
    """Those that COCO scores, by class and then by falling score."""
    ranked = detections[np.lexsort((-detections.scores, detections.classes))]
    rank = np.arange(len(ranked.classes)) - np.searchsorted(ranked.classes, ranked.classes)
    return ranked[rank < MAX_DETECTIONS]


def _as_coco(annotations: Sequence[Annotation], scores: Sequence[float], classes: list[int]) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": 0}],
        "categories": [{"id": class_} for class_ in classes],
        "annotations": [
            # Ids start at 1, because pycocotools reads 0 as no match. Areas matter only to the scores by size.
            {"id": id_, "image_id": 0, "category_id": class_, "bbox": box, "area": 1, "iscrowd": crowd, "score": score}
            for id_, ((class_, *box, crowd), score) in enumerate(zip(annotations, scores, strict=True), 1)
        ],
    }
    coco.createIndex()
    return coco


def match(detections: Detections, truth: Sequence[Annotation]) -> Matches:
    detections = best(detections)
    hits, ignored = np.zeros((2, len(detections.scores)), np.uint16)
    # A detection of a class that the image lacks is wrong without any matching.
    contested = np.flatnonzero(np.isin(detections.classes, [class_ for class_, *_ in truth]))
    if len(contested):
        candidates = detections[contested]
        classes = np.unique(candidates.classes).tolist()
        with contextlib.redirect_stdout(io.StringIO()):
            found = _as_coco(candidates.as_annotations(), candidates.scores.tolist(), classes)
            evaluation = COCOeval(_as_coco(truth, [1] * len(truth), classes), found, "bbox")
            evaluation.params.areaRng = _PROTOCOL.areaRng[:1]
            evaluation.evaluate()
        for result in evaluation.evalImgs:
            positions = contested[np.array(result["dtIds"]) - 1]
            hits[positions] = _THRESHOLD_BITS @ ((result["dtMatches"] > 0) & ~result["dtIgnore"])
            ignored[positions] = _THRESHOLD_BITS @ result["dtIgnore"]
    objects = np.array([class_ for class_, *_, is_crowd in truth if not is_crowd], np.int32)
    found_classes = detections.classes.astype(np.int32)
    return Matches(scores=detections.scores, classes=found_classes, hits=hits, ignored=ignored, objects=objects)


@numba.njit(cache=True, error_model="numpy")
def _average_precision(
    images: np.ndarray,
    hits: np.ndarray,
    ignored: np.ndarray,
    counts: np.ndarray,
    objects: np.ndarray,
    recalls: np.ndarray,
) -> np.ndarray:
    """One class's AP by row of `counts` and IoU threshold, or 0 without objects. Detections come best first."""
    result = np.zeros((len(counts), _THRESHOLDS))
    matched = np.flatnonzero(hits | ignored)
    for row in range(len(counts)):
        weights = counts[row]
        found, excused = np.zeros(_THRESHOLDS), np.zeros(_THRESHOLDS)
        level = np.zeros(_THRESHOLDS, np.int64)  # the highest of `recalls` reached so far
        precision = np.zeros((_THRESHOLDS, len(recalls)))
        seen = start = 0
        for position in matched:
            for image in images[start : position + 1]:
                seen += weights[image]
            start, weight = int(position) + 1, weights[images[position]]
            if weight == 0:
                continue
            for t in range(_THRESHOLDS):
                if ignored[position] >> t & 1:
                    excused[t] += weight
                elif hits[position] >> t & 1:
                    found[t] += weight
                    while level[t] + 1 < len(recalls) and recalls[level[t] + 1] <= found[t] / objects[row]:
                        level[t] += 1
                    precision[t, level[t]] = max(precision[t, level[t]], found[t] / (seen - excused[t]))
        for t in range(_THRESHOLDS):
            highest = total = 0.0  # the best precision at this recall or a higher one
            for value in precision[t, ::-1]:
                highest = max(highest, value)
                total += highest
            result[row, t] = total / len(recalls)
    return result


def mean_average_precision(matches: Sequence[Matches], counts: np.ndarray) -> np.ndarray:
    """A fraction for each row of `counts` and each IoU threshold from 0.5 to 0.95; 0 for a row with no objects."""
    scores, classes, hits, ignored, objects = (
        np.concatenate([image[field] for image in matches])  # type: ignore[literal-required]
        for field in ("scores", "classes", "hits", "ignored", "objects")
    )
    images = np.repeat(np.arange(len(matches), dtype=np.uint32), [len(image["scores"]) for image in matches])
    object_images = np.repeat(np.arange(len(matches)), [len(image["objects"]) for image in matches])
    counts = np.ascontiguousarray(counts, np.int32)
    total, present = np.zeros((len(counts), _THRESHOLDS)), np.zeros(len(counts))
    for class_ in np.unique(objects):
        drawn = counts[:, object_images[objects == class_]].sum(1)
        own = np.flatnonzero(classes == class_)
        own = own[np.argsort(-scores[own], kind="stable")]
        total += _average_precision(images[own], hits[own], ignored[own], counts, drawn, _PROTOCOL.recThrs)
        present += drawn > 0
    return total / np.maximum(present, 1)[:, None]
