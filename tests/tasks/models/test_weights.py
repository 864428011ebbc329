from pathlib import Path

import timm
import torch

from ..runner_support import quantlib_run, refusal, scores


def test_a_checkpoint_that_would_run_code_is_refused(colours):
    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"0.weight": Touch()}, "net.pt")
    assert "not a file of plain weights" in refusal(*colours, "model.checkpoint=net.pt")
    assert not Path("ran").exists()


def test_a_checkpoint_that_leaves_weights_random_is_refused(colours):
    torch.save({"state_dict": {"1.weight": torch.ones(1)}}, "net.pt")
    assert "it lacks 0.weight" in refusal(*colours, "model.checkpoint=net.pt")
    assert not Path("outputs/results.csv").exists()


def test_a_timm_model_from_a_local_file_with_its_own_classes(colours):
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), "tuned.pt")
    quantlib_run("model=timm", "model.name=test_resnet", "model.checkpoint=tuned.pt", "data.path=photos", "format=int8")
    assert {"top1", "agreement"} <= set(scores().metric)
