"""Set-up that the detection and segmentation tests share."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from PIL import Image
from torch.utils._pytree import tree_map_only

from quantlib_tasks.metrics.average_precision import Detections
from quantlib_tasks.models.checkpoints import Checkpoint

SHARED = Path(__file__).parents[3] / "shared"
needs_real_data = pytest.mark.skipif(not (SHARED / "data").is_dir(), reason="needs the real data sets")
CPU = torch.device("cpu")


def configure(*overrides):
    with initialize_config_module("quantlib_conf"):
        return compose("config", ["~format", "workers=0", *overrides])


def local(path):
    return Checkpoint(path.name, "0", path)


def write_image(path, width=64, height=48, seed=0):
    """Smooth blobs, which give a network more to tell apart than noise does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(path)
    return path


def write_label(path, label_ids):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(label_ids, np.uint8)).save(path)
    return path


def batches(task, samples):
    return list(task.batches(samples, task.groups(samples)))


def snapshot(batch):
    return copy.deepcopy(tree_map_only(torch.Tensor, lambda x: x.float().numpy(), batch))


@torch.no_grad()
def evaluate(task, model=None):
    """The scores of `model`, or of a second pass of the float one. It also checks that no batch is changed."""
    samples, outcomes = task.splits.evaluation, {}
    for group, batch in zip(task.groups(samples), batches(task, samples), strict=True):
        before = snapshot(batch)
        reference, output = task.predict(task.model, batch), task.predict(model or task.model, batch)
        np.testing.assert_equal(snapshot(batch), before)
        outcomes.update(zip(group, task.outcomes([samples[i] for i in group], batch, output, reference), strict=True))
    scores = task.score([outcomes[index] for index in range(len(samples))], np.ones((1, len(samples)), int))
    return {name: float(values[0]) for name, values in scores.items()}


def detections(*rows):
    """From rows of class, score and box."""
    table = np.array([(class_, score, *box) for class_, score, box in rows]).reshape(-1, 6)
    return Detections(table[:, 2:], table[:, 1], table[:, 0].astype(int))
