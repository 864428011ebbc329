import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from quantlib_tasks.metrics.average_precision import match, mean_average_precision

from ..vision_support import detections


def random_scene(random, index, tied):
    """With crowds, near misses, repeats, a class that no image has, and sometimes over 100 detections of a class."""
    truth = [
        (int(random.choice([1, 2, 90])), *random.uniform(5, 60, 4).tolist(), bool(random.random() < 0.15))
        for _ in range(index % 7)
    ]
    rows = [(id_, np.add(box, random.normal(0, 1.5, 4))) for id_, *box, _ in truth for _ in range(random.integers(3))]
    rows += [(random.choice([1, 2, 3]), random.uniform(5, 60, 4)) for _ in range(400 if index == 6 else index % 4)]
    scores = random.integers(1, 5, len(rows)) / 5 if tied else random.random(len(rows))
    return detections(*((class_, score, box) for (class_, box), score in zip(rows, scores, strict=True))), truth


def pycocotools_scores(scenes):
    truth = COCO()
    objects = [
        {"image_id": image, "category_id": class_, "bbox": box, "area": box[2] * box[3], "iscrowd": crowd}
        for image, (_, labels) in enumerate(scenes)
        for class_, *box, crowd in labels
    ]
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(scenes))],
        "categories": [{"id": id_} for id_ in (1, 2, 3, 90)],
        "annotations": [{**entry, "id": id_} for id_, entry in enumerate(objects, 1)],
    }
    truth.createIndex()
    results = [
        {"image_id": image, "category_id": int(class_), "bbox": box.tolist(), "score": score}
        for image, (found, _) in enumerate(scenes)
        for box, score, class_ in zip(found.boxes, found.scores, found.classes, strict=True)
    ]
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[:2]


@pytest.mark.parametrize("tied", [False, True])
def test_map_equals_pycocotools_on_the_plain_set(tied):
    random = np.random.default_rng(0)
    scenes = [random_scene(random, index, tied) for index in range(40)]
    (ours,) = mean_average_precision([match(*scene) for scene in scenes], np.ones((1, 40)))
    assert ours.mean() > 0.02
    assert [ours.mean(), ours[0]] == pytest.approx(pycocotools_scores(scenes), abs=1e-12)


def test_counts_equal_pycocotools_on_repeated_images():
    random = np.random.default_rng(1)
    scenes = [random_scene(random, index, tied=False) for index in range(20)]
    counts = np.vstack([random.multinomial(20, [1 / 20] * 20, 3), 20 * np.eye(20, dtype=int)[2]])
    for row, ours in zip(counts, mean_average_precision([match(*scene) for scene in scenes], counts), strict=True):
        repeated = [scene for scene, count in zip(scenes, row, strict=True) for _ in range(count)]
        assert [ours.mean(), ours[0]] == pytest.approx(pycocotools_scores(repeated), abs=1e-12)
