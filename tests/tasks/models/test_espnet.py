import pytest
import torch
from PIL import Image
from torch.nn import functional
from torchvision.transforms.v2.functional import pil_to_tensor

from quantlib_tasks.data import cityscapes
from quantlib_tasks.data.splits import Sample, Splits
from quantlib_tasks.models.espnet import ESPNet
from quantlib_tasks.segmentation import Segmentation

from ..vision_support import CPU, SHARED, batches, configure, local, needs_real_data, write_image


def test_the_config_gives_the_authors_preprocessing(tmp_path):
    torch.save(ESPNet().state_dict(), tmp_path / "espnet.pth")
    samples = [Sample(write_image(tmp_path / "photo.png", 1301, 701))]
    task = Segmentation(configure("model=espnet"), local(tmp_path / "espnet.pth"), Splits("", samples, samples), CPU)
    bgr = pil_to_tensor(Image.open(samples[0].input)).flip(0).float()
    mean, std = torch.tensor([[72.3923, 82.9089, 73.1584], [45.3192, 46.1529, 44.9148]])[..., None, None]
    expected = functional.interpolate(((bgr - mean) / std)[None], (512, 1024), mode="bilinear") / 255
    torch.testing.assert_close(batches(task, samples)[0]["pixels"], expected, atol=1e-7, rtol=1e-4)


def test_every_weight_takes_part_in_logits_of_the_input_size():
    model = ESPNet()
    logits = model(torch.randn(1, 3, 24, 40))
    logits.sum().backward()
    assert logits.shape == (1, 20, 24, 40)
    assert all(parameter.grad is not None for parameter in model.parameters())


@needs_real_data
def test_the_authors_checkpoint_gives_the_reference_score():
    cfg = configure("model=espnet")
    checkpoint = local(SHARED / "weights" / cfg.model.url.rpartition("/")[2])
    task = Segmentation(cfg, checkpoint, cityscapes.read(cfg, SHARED / "data"), CPU)
    outcomes = []
    for frame in task.splits.evaluation:
        (batch,) = batches(task, [frame])
        logits = task.predict(task.model, batch)
        outcomes += task.outcomes([frame], batch, logits, logits)
    assert task.score(outcomes, torch.ones(1, 10).numpy())["miou"] == pytest.approx([54.01], abs=0.01)
