import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.metrics import jaccard_score
from torch.nn import functional

from quantlib_tasks.data.cityscapes import CLASS_NAMES, read_train_ids
from quantlib_tasks.data.splits import Sample, Splits
from quantlib_tasks.segmentation import Segmentation

from .vision_support import CPU, batches, configure, evaluate, local, write_image, write_label

ROAD, SIDEWALK, CAR, VOID = 7, 8, 26, 0


def pointwise(folder, samples, *overrides, outputs=19):
    """A task whose model predicts class 0 for red pixels, 1 for green and 2 for blue."""
    weight = torch.eye(outputs, 3)[..., None, None]
    torch.save({"weight": weight, "bias": torch.zeros(outputs)}, folder / "weights.pth")
    cfg = configure("model=espnet", "model._target_=torch.nn.Conv2d", "model.image.size=null", *overrides)
    cfg.model.args = {"in_channels": 3, "out_channels": outputs, "kernel_size": 1}
    cfg.model.image.update(mean=[0, 0, 0], std=[1, 1, 1], bgr=False)
    return Segmentation(cfg, local(folder / "weights.pth"), Splits("cityscapes", [], samples, CLASS_NAMES), CPU)


def sample(folder, name, predicted, label_ids):
    Image.fromarray(255 * np.eye(3, dtype=np.uint8)[np.asarray(predicted)]).save(folder / f"{name}.png")
    return Sample(folder / f"{name}.png", write_label(folder / f"{name}_label.png", label_ids))


@pytest.fixture
def two_frames(tmp_path):
    return [
        sample(tmp_path, "a", [[0, 0, 0, 0]], [[ROAD] * 4]),
        sample(tmp_path, "b", [[1, 1, 1, 0]], [[ROAD, SIDEWALK, SIDEWALK, VOID]]),
    ]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_one_confusion_matrix_serves_the_whole_split(tmp_path, two_frames, batch_size):
    scores = evaluate(pointwise(tmp_path, two_frames, f"eval.batch_size={batch_size}"))
    assert list(scores) == ["miou", "pixel_accuracy", "agreement", "kl"]
    assert list(scores.values()) == pytest.approx([73.33, 100 * 6 / 7, 100, 0], abs=0.005)


def test_counts_weigh_like_repeated_frames_and_absent_classes_are_left_out(tmp_path):
    random = np.random.default_rng(0)
    predicted = random.integers(0, 3, (4, 5, 6))
    label_ids = random.choice([ROAD, SIDEWALK, VOID, CAR], predicted.shape)
    samples = [sample(tmp_path, index, predicted[index], label_ids[index]) for index in range(4)]
    task = pointwise(tmp_path, samples, "eval.batch_size=4")
    (batch,) = batches(task, samples)
    output = task.predict(task.model, batch)
    outcomes = task.outcomes(samples, batch, output, output)
    counts = np.array([[1, 1, 1, 1], [3, 0, 1, 0]])
    truth = np.stack([read_train_ids(s.label) for s in samples])
    for row, miou in zip(counts, task.score(outcomes, counts)["miou"], strict=True):
        labels, guesses = truth.repeat(row, 0), predicted.repeat(row, 0)
        expected = jaccard_score(labels[labels != 255], guesses[labels != 255], labels=[0, 1, 13], average="macro")
        assert miou == pytest.approx(100 * expected)


def test_agreement_and_kl_need_no_labels_and_images_may_differ_in_size(tmp_path):
    samples = [Sample(write_image(tmp_path / f"{i}.png", 30 + i % 2, 40, seed=i)) for i in range(3)]
    task = pointwise(tmp_path, samples, "eval.batch_size=4")
    changed = copy.deepcopy(task.model)
    changed.bias[1] = 0.2
    pairs = [(task.model(b["pixels"]), changed(b["pixels"])) for s in samples for b in batches(task, [s])]
    same = [(p.argmax(1) == q.argmax(1)).double().mean() for p, q in pairs]
    kl = [functional.kl_div(q.log_softmax(1), p.softmax(1), reduction="none").sum(1).mean() for p, q in pairs]
    assert task.groups(samples) == [[0, 2], [1]]
    assert evaluate(task, changed) == pytest.approx({"agreement": 100 * np.mean(same), "kl": np.mean(kl)}, rel=1e-3)
    assert np.mean(same) < 1


def test_logits_are_upsampled_to_the_labels_before_the_argmax(tmp_path):
    frame = sample(tmp_path, "a", [[0] * 8], [[ROAD] * 5 + [SIDEWALK] * 3])
    task = pointwise(tmp_path, [frame])
    logits = torch.zeros(1, 19, 1, 2)
    logits[0, 0, 0, 0], logits[0, 1, 0, 1] = 3, 1  # they cross after the fifth pixel, not the fourth
    outcomes = task.outcomes([frame], batches(task, [frame])[0], logits, logits)
    assert task.score(outcomes, np.ones((1, 1)))["miou"] == pytest.approx([100])


def test_an_outcome_is_small_whatever_the_frame_size(tmp_path):
    frame = sample(tmp_path, "a", np.zeros((256, 512), int), np.full((256, 512), ROAD))
    task = pointwise(tmp_path, [frame])
    (batch,) = batches(task, [frame])
    logits = task.predict(task.model, batch)
    assert len(pickle.dumps(task.outcomes([frame], batch, logits, logits))) < 1000


def test_a_twentieth_output_is_never_predicted(tmp_path, two_frames):
    task = pointwise(tmp_path, two_frames, outputs=20)
    task.model.bias[19] = 100
    assert evaluate(task)["miou"] == pytest.approx(73.33, abs=0.005)


def test_outputs_are_matched_by_name(tmp_path, two_frames):
    names = ",".join(name.replace(" ", "_") for name in ("Sidewalk", "Road", *CLASS_NAMES[2:]))
    scores = evaluate(pointwise(tmp_path, two_frames, f"model.labels=[{names}]"))
    assert scores["pixel_accuracy"] == pytest.approx(100 / 7)


def test_a_model_of_other_classes_is_refused(tmp_path, two_frames):
    with pytest.raises(ValueError, match="no class named 'road'"):
        evaluate(pointwise(tmp_path, two_frames, outputs=150))
    with pytest.raises(ValueError, match="no class named 'road'"):
        pointwise(tmp_path, two_frames, f"model.labels=[{','.join('abcdefghijklmnopqrs')}]")


def test_inputs_that_do_not_line_up_with_labels_are_refused(tmp_path, two_frames):
    with pytest.raises(ValueError, match="centre crop"):
        pointwise(tmp_path, two_frames, "model.image.size=224")
    with pytest.raises(ValueError, match=r"c_label\.png is \(1, 1\) pixels"):
        evaluate(pointwise(tmp_path, [sample(tmp_path, "c", [[0, 0]], [[ROAD]])]))


@pytest.fixture(scope="module")
def segformer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segformer")
    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        depths=[1] * 4,
        hidden_sizes=[4] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=4,
        initializer_range=0.5,
        id2label=dict(enumerate(CLASS_NAMES)),
    )
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(folder)
    transformers.SegformerImageProcessor().save_pretrained(folder)
    return local(folder)


def hub_task(checkpoint, samples, *overrides):
    cfg = configure("model=segformer", "model.library=transformers", *overrides)
    return Segmentation(cfg, checkpoint, Splits("cityscapes", [], samples, CLASS_NAMES), CPU)


def test_a_hub_segformer_slides_over_the_full_frame(tmp_path, segformer):
    label = write_label(tmp_path / "label.png", np.full((1024, 2048), ROAD))
    task = hub_task(segformer, [Sample(write_image(tmp_path / "frame.png", 2048, 1024), label)])
    (batch,) = batches(task, task.splits.evaluation)
    windows = []

    def record(pixel_values):
        windows.append(pixel_values)
        return SimpleNamespace(logits=torch.full((1, 19, 2, 2), len(windows)))

    logits = task.predict(record, batch)
    for window, left in zip(windows, (0, 768, 1024), strict=True):
        assert torch.equal(window, batch["pixels"][..., left : left + 1024])
    assert logits.shape == (1, 19, 1024, 2048)
    assert logits[0, 0, 0, [0, 800, 1100, 2000]].tolist() == [1, 1.5, 2.5, 3]
    assert (task.protocol["window"], task.protocol["stride"]) == (1024, 768)


@pytest.mark.parametrize(("window", "size"), [("64", (50, 130)), ("null", (128, 128))])
def test_a_hub_model_runs_on_any_photo(tmp_path, segformer, window, size):
    task = hub_task(segformer, [Sample(write_image(tmp_path / "photo.png", 130, 50))], f"+model.window={window}")
    batch = pickle.loads(pickle.dumps(task.prepare))(task.splits.evaluation)
    assert task.predict(task.model, batch).shape == (1, 19, *size)
    assert evaluate(task) == {"agreement": 100, "kl": 0}
