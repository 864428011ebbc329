from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from quantlib_tasks import data
from quantlib_tasks.data.folders import list_images
from quantlib_tasks.data.images import open_image

from ..runner_support import NET, quantlib_run, refusal, scores, value, write_photos
from ..vision_support import configure


@pytest.mark.parametrize(
    ("mode", "format"), [("L", "PNG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "GIF"), ("I;16", "PNG")]
)
def test_any_mode_under_any_name_gives_the_same_pixels(mode, format, tmp_path):
    grey = np.full((8, 8), 102, np.uint8)
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save(tmp_path / "photo.JPEG", format)
    np.testing.assert_allclose(open_image(tmp_path / "photo.JPEG"), np.full((8, 8, 3), 102), atol=1)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [("a.tiff", np.float32(0.4)), ("a.pgm", np.uint16(102 * 257)), ("a.pgm", np.uint8(102)), ("a.jp2", np.uint8(102))],
)
def test_rarer_files_are_listed_and_decoded(name, pixels, tmp_path):
    Image.fromarray(np.full((8, 8), pixels)).save(tmp_path / name)
    [sample] = list_images(tmp_path).samples()
    np.testing.assert_allclose(open_image(sample.input), np.full((8, 8, 3), 102), atol=1)


def test_an_image_whose_white_is_unknown_is_refused(tmp_path):
    Image.fromarray(np.full((8, 8), 3000.5, np.float32)).save(tmp_path / "a.tiff")
    with pytest.raises(ValueError, match="white is unknown"):
        open_image(tmp_path / "a.tiff")


def test_a_link_to_a_parent_repeats_nothing(colours):
    Path("photos/red/up").symlink_to("..")
    assert len(list_images(Path("photos")).images) == 18


@pytest.mark.parametrize("names", [("Training", "Testing"), ("train", "dev"), ("seg_train", "seg_test")])
def test_split_folders_are_not_classes(names, colours):
    for name in names:
        write_photos(Path("split", name))
    quantlib_run(*colours, "data.path=split")
    assert value("fp32", "top1") == 100 and set(scores().n_eval) == {18}


def test_the_label_mapping_is_shown_and_recorded(colours, capsys):
    quantlib_run(*colours)
    assert "blue=0, green=1, red=2" in capsys.readouterr().out and "red=2" in scores().notes[0]


def test_stray_files_and_upper_case_extensions_change_nothing(colours):
    quantlib_run(*colours, "output=clean")
    Path("photos/red/0.png").rename("photos/red/0.PNG")
    Path("photos/.ipynb_checkpoints").mkdir()
    for stray in ("red/.DS_Store", "red/._1.png", "red/Thumbs.db", "notes.txt", ".ipynb_checkpoints/1.png"):
        Path("photos", stray).write_text("not an image")
    quantlib_run(*colours)
    assert list(scores().value) == list(scores("clean").value)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kept", [0, 200])
def test_a_corrupt_image_stops_the_run_by_name(workers, kept, colours):
    Path("photos/red/3.png").write_bytes(Path("photos/red/3.png").read_bytes()[:kept])
    assert "Cannot decode photos/red/3.png" in refusal(*colours, f"workers={workers}")


def test_a_flat_folder_has_no_labels(colours):
    quantlib_run(*colours, "data.path=photos/red")
    assert "top1" not in set(scores().metric)


def test_classes_are_matched_by_name_when_some_are_absent(colours):
    Path("photos/blue").rename("blue")
    assert "model.labels" in refusal(*colours)
    quantlib_run(*colours, "model.labels=[Blue,Green,Red]")
    assert value("fp32", "top1") == 100


def test_calibration_never_sees_the_evaluation_samples(colours):
    splits = data.read(configure("data.path=photos"), "classification")
    calibration, evaluation = ({sample.input for sample in split} for split in (splits.calibration, splits.evaluation))
    assert len(calibration | evaluation) == 18 and not calibration & evaluation
    assert "is the evaluation data" in refusal(*colours, "data.calibration_path=photos")


@pytest.fixture
def thousand_classes(colours):
    """A model that says class 1 for red and class 999 for blue."""
    Path("colournet.py").write_text(NET.replace("Conv2d(3, 3", "Conv2d(3, 1000"))
    weight = torch.zeros(1000, 3, 1, 1)
    weight[1, 0] = weight[999, 2] = 1
    save_file({"0.weight": weight}, "net.safetensors")
    return [argument for argument in colours if not argument.startswith("data.")]


def test_an_imagenet_subset_keeps_its_class_numbers(thousand_classes):
    Path("data/imagenet/val").mkdir(parents=True)
    for old, new in (("red", "val/n01443537"), ("blue", "val/n15075141"), ("green", "train")):
        Path("photos", old).rename(f"data/imagenet/{new}")
    quantlib_run(*thousand_classes, "data.root=data")
    assert value("fp32", "top1") == 100


def test_a_flat_imagenet_folder_says_what_is_missing(thousand_classes):
    Path("data/imagenet").mkdir(parents=True)
    for old, new in (("red", "val"), ("green", "train")):
        Path("photos", old).rename(f"data/imagenet/{new}")
    assert "a folder per class" in refusal(*thousand_classes, "data.root=data")


def test_imagenet_streams_from_the_hub(thousand_classes, monkeypatch):
    def load_dataset(name, split, streaming):
        assert name == "ILSVRC/imagenet-1k" and streaming
        images = [
            {"bytes": Path(f"photos/{colour}/0.png").read_bytes(), "path": None} for colour in ("red", "blue") * 3
        ]
        table = datasets.Dataset.from_dict({"image": images, "label": [1, 999] * 3})
        return table.cast_column("image", datasets.Image()).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    quantlib_run(*thousand_classes, "data=hub", "eval.limit=4")
    assert value("fp32", "top1") == 100 and set(scores().n_eval) == {4}
