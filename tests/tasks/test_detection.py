import copy
import pickle

import numpy as np
import pytest
import torch
import transformers

from quantlib_tasks.data.coco import CATEGORY_IDS
from quantlib_tasks.data.splits import Sample, Splits
from quantlib_tasks.detection import Detection, Prediction

from .vision_support import CPU, batches, configure, detections, evaluate, local, write_image

CLASS_NAMES = tuple(f"thing {id_}" if id_ in CATEGORY_IDS else "" for id_ in range(91))
BOX = (10.0, 10.0, 20.0, 20.0)


def save_detector(folder, names):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    sizes |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=12, id2label=dict(enumerate(names)), **sizes)
    model = transformers.DetrForObjectDetection(config)
    torch.nn.init.normal_(model.class_labels_classifier.weight, std=2)
    model.save_pretrained(folder)
    transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64}).save_pretrained(folder)
    return local(folder)


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    return save_detector(tmp_path_factory.mktemp("detr"), [name or "N/A" for name in CLASS_NAMES])


def make_task(checkpoint, samples, *overrides):
    return Detection(configure("model=detr", *overrides), checkpoint, Splits("coco", [], samples, CLASS_NAMES), CPU)


def score(checkpoint, found, reference, label=None):
    task = make_task(checkpoint, [Sample(None, label)])
    outcomes = task.outcomes(task.splits.evaluation, None, [Prediction(found)], [Prediction(reference)])
    return {name: values[0] for name, values in task.score(outcomes, np.ones((1, 1), int)).items()}


def test_no_detections_at_all_score_zero(detr):
    scores = score(detr, detections(), detections((1, 0.9, BOX)), ((1, *BOX, False),))
    assert list(scores.items()) == [("map", 0), ("map50", 0), ("agreement", 0)]


@pytest.mark.parametrize(
    "names",
    [
        [f"LABEL_{index}" for index in range(80)],
        ["another spelling", *(name for name in CLASS_NAMES[2:] if name)],
        [f"LABEL_{index}" for index in range(91)],
        ["Thing_1", "extra", *(name for name in CLASS_NAMES[2:] if name)],
    ],
    ids=["80 unnamed", "80 respelled", "91 unnamed", "by name"],
)
def test_the_last_class_is_category_90(tmp_path, names):
    found = detections((len(names) - 1, 0.9, BOX))
    assert score(save_detector(tmp_path, names), found, found, ((90, *BOX, False),))["map"] == 100


def test_a_model_of_other_classes_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no class named 'thing 1'"):
        make_task(save_detector(tmp_path, [f"bird {index}" for index in range(80)]), [Sample(None, ())])


def test_agreement_is_map_against_the_confident_float_detections(detr):
    reference = detections((1, 0.9, BOX), (2, 0.8, BOX), (3, 0.1, BOX))
    assert score(detr, detections((1, 0.2, BOX)), reference) == {"agreement": 50}


@pytest.mark.parametrize(
    "found",
    [
        detections(),
        detections((1, 0.1, BOX)),
        detections((1, 0.9, (5, 5, 0, 3)), (1, 0.8, BOX), (1, 0.8, BOX)),
        detections(*((1, 0.5, (index, 0, 9, 9)) for index in range(120))),
    ],
    ids=["none", "none confident", "empty and repeated boxes", "over 100"],
)
def test_float_detections_agree_with_themselves(detr, found):
    assert score(detr, found, found) == {"agreement": 100}


def test_confidence_where_the_float_model_has_none_is_disagreement(detr):
    assert score(detr, detections((1, 0.9, BOX)), detections()) == {"agreement": 0}


@pytest.fixture
def photos(tmp_path):
    return [Sample(write_image(tmp_path / f"{i}.jpg", 200, 100 + 60 * (i % 2), seed=i)) for i in range(3)]


def test_boxes_are_in_the_pixels_of_the_original_image(detr, photos):
    task = make_task(detr, [Sample(photos[0].input, ((90, 50, 25, 100, 50, False),))])
    task.model.bbox_predictor.layers[-1].weight.zero_()  # a centre and a size of one half
    task.model.bbox_predictor.layers[-1].bias.zero_()
    task.model.class_labels_classifier.bias[90] = 1000
    assert evaluate(task) == {"map": 100, "map50": 100, "agreement": 100, "kl": 0, "output_error": 0}
    assert task.protocol["input_size"] == {"shortest_edge": 32, "longest_edge": 64}


def test_scores_without_labels_do_not_depend_on_the_batch_size(detr, photos):
    single, batched = (make_task(detr, photos, f"eval.batch_size={size}") for size in (1, 3))
    changed = copy.deepcopy(single.model)
    changed.class_labels_classifier.weight.neg_()
    scores = evaluate(single, changed)
    assert list(scores) == ["agreement", "kl", "output_error"]
    assert scores["agreement"] < 100 and scores["kl"] > 0
    assert evaluate(batched, changed) == pytest.approx(scores, rel=1e-4)


def test_a_model_that_overflows_detects_nothing(detr, photos):
    task = make_task(detr, photos)
    broken = copy.deepcopy(task.model)
    broken.bbox_predictor.layers[-1].bias.fill_(torch.nan)
    assert evaluate(task, broken)["agreement"] == 0


def test_half_precision_runs(detr, photos):
    assert evaluate(make_task(detr, photos, "dtype=bfloat16")) == {"agreement": 100, "kl": 0, "output_error": 0}


def test_preparation_pickles_without_the_model_and_names_a_corrupt_image(detr, photos):
    task = make_task(detr, photos, "eval.batch_size=2")
    assert b"DetrForObjectDetection" not in pickle.dumps(task.prepare)
    photos[1].input.write_text("not an image")
    with pytest.raises(ValueError, match=r"Cannot decode .*1\.jpg"):
        batches(task, photos)
