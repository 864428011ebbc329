import json
import subprocess
import sys

import pytest

from quantlib_tasks.data import coco
from quantlib_tasks.errors import Unavailable

from ..vision_support import SHARED, configure, needs_real_data, write_image

DOCUMENT = {  # with no "info"
    "images": [{"id": id_, "file_name": f"{id_}.jpg"} for id_ in (9, 2, 5)],
    "categories": [{"id": 90, "name": "toothbrush"}, {"id": 1, "name": "person"}],
    "annotations": [
        {"id": 0, "image_id": 9, "category_id": 90, "bbox": [1, 2, 3, 4], "segmentation": [[1, 2], [3.5]]},
        {"id": 1, "image_id": 2, "category_id": 1, "segmentation": [], "bbox": [5, 6, 7, 8], "iscrowd": 1},
    ],
}


@pytest.fixture
def root(tmp_path):
    for name in ("val2017/9.jpg", "val2017/2.jpg", "val2017/5.jpg", "train2017/a.jpg", "train2017/b.JPG"):
        write_image(tmp_path / "coco" / name)
    for stray in ("._a.jpg", "notes.txt"):
        (tmp_path / "coco/train2017" / stray).touch()
    (tmp_path / "coco/annotations").mkdir()
    annotate(tmp_path, json.dumps(DOCUMENT))
    return tmp_path


def annotate(root, text):
    (root / "coco/annotations/instances_val2017.json").write_text(text, encoding="utf-8-sig")


def test_labels_keep_category_ids_crowds_and_empty_images(root):
    splits = coco.read(configure(), root)
    assert [(sample.input.name, sample.label) for sample in splits.evaluation] == [
        ("2.jpg", ((1, 5, 6, 7, 8, True),)),
        ("5.jpg", ()),
        ("9.jpg", ((90, 1, 2, 3, 4, False),)),
    ]
    assert (splits.class_names[1], splits.class_names[90]) == ("person", "toothbrush")


def test_calibration_is_unlabelled_training_images(root):
    samples = coco.read(configure(), root).calibration
    assert {(s.input.parent.name, s.input.name, s.label) for s in samples} == {
        ("train2017", "a.jpg", None),
        ("train2017", "b.JPG", None),
    }


def test_limits(root):
    splits = coco.read(configure("eval.limit=2", "calibration.samples=1"), root)
    assert (len(splits.evaluation), len(splits.calibration)) == (2, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "Expecting"),
        (json.dumps({"images": [], "categories": []}), "lacks 'annotations'"),
        (json.dumps({**DOCUMENT, "annotations": []}), "no objects"),
    ],
)
def test_bad_annotations_name_the_file_and_cause(root, text, cause):
    annotate(root, text)
    with pytest.raises(ValueError, match=f"instances_val2017.json.*{cause}"):
        coco.read(configure(), root)


def test_a_missing_image_is_not_skipped(root):
    (root / "coco/val2017/5.jpg").unlink()
    with pytest.raises(ValueError, match=r"5\.jpg, which is missing"):
        coco.read(configure(), root)


def test_a_missing_set_names_the_expected_path(tmp_path):
    with pytest.raises(Unavailable, match="coco/annotations/instances_val2017"):
        coco.read(configure(), tmp_path)


def test_readers_do_not_import_torch():
    code = "import sys, quantlib_tasks.data.coco, quantlib_tasks.data.cityscapes; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@needs_real_data
def test_the_real_categories_are_the_80_ids_up_to_90():
    splits = coco.read(configure(), SHARED / "data")
    assert tuple(id_ for id_, name in enumerate(splits.class_names) if name) == coco.CATEGORY_IDS
    assert {entry[0] for sample in splits.evaluation for entry in sample.label} == set(coco.CATEGORY_IDS)
