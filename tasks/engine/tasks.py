"""Build an experiment's task, on its device."""

import torch

from ..task import Task
from .experiment import Experiment, head_of


def build_task(experiment: Experiment) -> Task:
    if "task" in experiment.loaded:
        return experiment.loaded["task"]
    device = _device(experiment.cfg.device)
    task = _task_class(experiment)(experiment.cfg, experiment.checkpoint, experiment.splits, device)
    if experiment.held_out:
        task.held_out = type(task)(experiment.cfg, experiment.checkpoint, experiment.held_out, device)
        task.held_out.model = task.model
    return experiment.loaded.setdefault("task", task)


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise ValueError(f"device={name}: this machine has no such device.")
    return device


def _task_class(experiment: Experiment) -> type[Task]:
    """Each task is imported only when it is needed, since its libraries take seconds to load."""
    if experiment.task == "classification":
        from ..classification import Classification

        return Classification
    if experiment.task == "detection":
        from ..detection import Detection

        return Detection
    if experiment.task == "segmentation":
        from ..segmentation import Segmentation

        return Segmentation
    from ..features import ImageFeatures, TextFeatures
    from ..language import MaskedTokens, Perplexity
    from ..text import TextClassification

    if experiment.task.endswith("_features"):
        return TextFeatures if experiment.task == "text_features" else ImageFeatures
    if experiment.task == "perplexity":
        return Perplexity
    if head_of(experiment.checkpoint).endswith("MaskedLM") and not experiment.splits.is_labelled:
        return MaskedTokens
    return TextClassification
