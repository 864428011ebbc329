"""Save the quantized model that a run has measured."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

import quantlib as ql
from quantlib.recipes import Recipe

from ..errors import missing_extra
from ..settings import exports
from ..store import Store
from ..task import Task
from .experiment import Experiment
from .planning import run_once
from .tasks import build_task


def check_export(cfg: DictConfig, recipes: list[Recipe]) -> None:
    if len(recipes) != 1:
        raise ValueError("export= saves one quantized model, so it needs one format, other than fp32.")
    if "onnx" in exports(cfg) and cfg.model.library == "openmmlab":
        raise ValueError("OpenMMLab's models do not export to ONNX here. Use export=safetensors.")
    if "onnx" in exports(cfg) and find_spec("onnxscript") is None:
        raise missing_extra("export=onnx", "onnx")


def _example(task: Task) -> Any:
    """The arguments with which the task calls its model."""
    calls = []
    with task.model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs or args), with_kwargs=True):
        run_once(task)
    return calls[0]


def export(experiment: Experiment, name: str, store: Store) -> list[Path]:
    """`name` is that of a stored result."""
    task = build_task(experiment)
    quantized, paths = ql.apply(task.model, ql.Plan.load(store.plan_path(name))), []
    for kind in exports(experiment.cfg):
        paths.append(path := store.folder / "models" / f"{name}.{kind}")
        if kind == "onnx":
            ql.export_onnx(quantized, _example(task), path)
        else:
            ql.save_quantized(quantized, path)
    return paths
