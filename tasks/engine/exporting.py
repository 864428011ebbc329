"""Save the quantized model that a run has measured."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from omegaconf import DictConfig

import quantlib as ql
from quantlib.recipes import Recipe

from ..errors import missing_extra
from ..settings import exports
from ..store import Result, Store
from . import onnx_runtime
from .experiment import Experiment
from .tasks import build_task


def check_export(cfg: DictConfig, recipes: list[Recipe]) -> None:
    if len(recipes) != 1:
        raise ValueError("export= saves one quantized model, so it needs one format, other than fp32.")
    if "onnx" in exports(cfg) and cfg.model.library == "openmmlab":
        raise ValueError("OpenMMLab's models do not export to ONNX here. Use export=safetensors.")
    if "onnx" in exports(cfg) and find_spec("onnxscript") is None:
        raise missing_extra("export=onnx", "onnx")
    if "onnx" in exports(cfg) and cfg.dtype != "float32":
        raise ValueError(f"export=onnx needs dtype=float32, not {cfg.dtype}.")


def rehearse(experiment: Experiment) -> None:
    """Find what would stop the export, before the long work."""
    if "onnx" in exports(experiment.cfg):
        experiment.loaded["float_onnx"] = onnx_runtime.float_file(build_task(experiment))


def export(experiment: Experiment, result: Result, store: Store) -> Iterator[tuple[Path, str | None]]:
    """Each file, with what running it has shown."""
    task = build_task(experiment)
    quantized = ql.apply(task.model, ql.Plan.load(store.plan_path(result["id"])))
    for kind in exports(experiment.cfg):
        path = store.folder / "models" / f"{result['id']}.{kind}"
        if kind == "onnx":
            ql.export_onnx(quantized, onnx_runtime.example_of(task), path)
            yield path, onnx_runtime.trial(task, path, experiment.loaded["float_onnx"], result)
        else:
            ql.save_quantized(quantized, path)
            yield path, None
