"""Save the quantized model that a run has measured."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from omegaconf import DictConfig
from torch import nn

import quantlib as ql
from quantlib.export.compressed_tensors import check_model, write_checkpoint
from quantlib.recipes import Recipe

from ..errors import missing_extra
from ..settings import exports
from ..store import Result, Store
from ..task import Task
from . import onnx_runtime
from .evaluation import load_plan
from .experiment import Experiment
from .tasks import build_task


def check_export(cfg: DictConfig, recipes: list[Recipe]) -> None:
    if len(recipes) != 1:
        raise ValueError("export= saves one quantized model, so it needs one format, other than fp32.")
    if "onnx" in exports(cfg) and cfg.model.library == "openmmlab":
        raise ValueError("OpenMMLab's models do not export to ONNX here. Use export=safetensors.")
    if "onnx" in exports(cfg) and find_spec("onnxscript") is None:
        raise missing_extra("export=onnx", "onnx")
    if "compressed_tensors" in exports(cfg) and find_spec("compressed_tensors") is None:
        raise missing_extra("export=compressed_tensors", "compressed-tensors")
    if "onnx" in exports(cfg) and cfg.dtype != "float32":
        raise ValueError(f"export=onnx needs dtype=float32, not {cfg.dtype}.")


def rehearse(experiment: Experiment) -> None:
    """Find what would stop the export, before the long work."""
    if "onnx" in exports(experiment.cfg):
        experiment.loaded["float_onnx"] = onnx_runtime.float_file(build_task(experiment))
    if "compressed_tensors" in exports(experiment.cfg):
        if experiment.task != "perplexity":
            raise ValueError("export=compressed_tensors is for causal language models. Use safetensors or onnx.")
        check_model(build_task(experiment).model)


def export(experiment: Experiment, result: Result, store: Store) -> Iterator[tuple[Path, str | None]]:
    """Each file, with what running it has shown."""
    task = build_task(experiment)
    plan = load_plan(task, store, result["id"])
    quantized = cache(partial(ql.apply, task.model, plan))
    for kind in exports(experiment.cfg):
        path, finding = store.folder / "models" / f"{result['id']}.{kind}", None
        if kind == "onnx":
            ql.export_onnx(quantized(), onnx_runtime.example_of(task), path)
            finding = onnx_runtime.trial(task, path, experiment.loaded["float_onnx"], result)
        elif kind == "safetensors":
            ql.save_quantized(quantized(), path)
        else:
            path = path.with_name(result["id"])
            parts = task.stages.quantized(plan, "exporting") if task.stages else [quantized()]
            _write_checkpoint(experiment, task, plan, parts, path)
        yield path, finding


def _write_checkpoint(
    experiment: Experiment, task: Task, plan: ql.Plan, parts: Iterable[nn.Module], path: Path
) -> None:
    """What stays in float keeps the type that it came in."""
    from ..models import hf

    dtype = hf.config_of(experiment.checkpoint).dtype
    write_checkpoint(task.model, plan, parts, path, hf.tokenizer(experiment.checkpoint), dtype)
