import numpy as np
import pytest

from quantlib_tasks.data import cityscapes
from quantlib_tasks.errors import Unavailable

from ..vision_support import configure, write_image, write_label


@pytest.fixture
def root(tmp_path):
    for split, city in (("val", "ulm"), ("val", "köln"), ("train", "jena")):
        write_image(tmp_path / f"cityscapes/leftImg8bit/{split}/{city}/{city}_0_1_leftImg8bit.png")
    for city in ("ulm", "köln"):
        write_label(tmp_path / f"cityscapes/gtFine/val/{city}/{city}_0_1_gtFine_labelIds.png", [[7]])
    return tmp_path


def test_frames_pair_with_their_labels_and_calibration_needs_none(root):
    splits = cityscapes.read(configure(), root)
    assert [(sample.input.name, sample.label.name) for sample in splits.evaluation] == [
        (f"{city}_0_1_leftImg8bit.png", f"{city}_0_1_gtFine_labelIds.png") for city in ("köln", "ulm")
    ]
    assert [(sample.input.parent.name, sample.label) for sample in splits.calibration] == [("jena", None)]
    assert len(cityscapes.read(configure("eval.limit=1"), root).evaluation) == 1


def test_a_missing_label_is_named(root):
    next(root.rglob("ulm*labelIds.png")).unlink()
    with pytest.raises(Unavailable, match="ulm_0_1_gtFine_labelIds"):
        cityscapes.read(configure(), root)


@pytest.mark.parametrize("as_rgb", [False, True])
def test_label_ids_become_train_ids(tmp_path, as_rgb):
    label_ids = np.arange(256).reshape(1, 256)
    path = write_label(tmp_path / "label.png", np.dstack([label_ids] * 3) if as_rgb else label_ids)
    scored = [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]
    expected = [scored.index(id_) if id_ in scored else 255 for id_ in range(256)]
    assert cityscapes.read_train_ids(path)[0].tolist() == expected


def test_colour_and_corrupt_labels_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"colour\.png holds colours"):
        cityscapes.read_train_ids(write_image(tmp_path / "colour.png"))
    (tmp_path / "broken.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"Cannot decode .*broken\.png"):
        cityscapes.read_train_ids(tmp_path / "broken.png")
