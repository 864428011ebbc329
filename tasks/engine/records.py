"""What a stored result says: its scores, and all that tells it apart from any other."""

from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

import quantlib as ql
from quantlib.evaluation.answer import is_per_tensor
from quantlib.evaluation.intervals import Scores
from quantlib.recipes import Recipe
from quantlib.selection.selecting import FLOAT_HEAD

from .. import settings
from ..metrics.scores import against_float
from ..store import Result
from ..task import Task
from .experiment import Experiment, versions

_PATHS = ("data.path", "data.calibration_path", "model.checkpoint")
_SHOWN_ELSEWHERE = ("model.label", "model.name", "model.task", "model.library", "seed", "dtype")


def plan_details(plan: ql.Plan) -> dict[str, Any]:
    heads = [layer for layer, reason in plan.skipped.items() if reason == FLOAT_HEAD]
    remedy = "" if plan.recipe.get("target") == "vllm" else "; format.quantize_head=true includes it"
    notes = [f"{plan.recipe['name']} leaves {head} in float{remedy}." for head in heads]
    return {"bits": plan.bits, "mac_share": plan.mac_share, "skipped": plan.skipped, "notes": notes}


def record_of(
    experiment: Experiment, task: Task, recipe: Recipe, scores: Scores, reference: Scores, details: dict[str, Any]
) -> Result:
    cfg, splits = experiment.cfg, task.splits
    label_notes = [str(task.label_map)] if task.label_map and splits.name.startswith("own/") else []
    record = details | {
        "experiment": experiment.key(recipe),
        "model": cfg.model.label,
        "task": splits.name if splits.name.startswith("glue/") and experiment.task == "text" else experiment.task,
        "format": recipe.name,
        "data": splits.name,
        "is_labelled": splits.is_labelled,
        "label_map": task.label_map._asdict() if task.label_map else None,
        "n_eval": len(splits.evaluation),
        "n_calibration": 0 if recipe.is_float else len(splits.calibration),
        "seed": cfg.seed,
        "checkpoint": experiment.checkpoint.name,
        "revision": experiment.checkpoint.revision,
        "device": torch.cuda.get_device_name(task.device) if task.device.type == "cuda" else task.device.type,
        "dtype": cfg.dtype,
        "recipe": recipe.describe(),
        "is_per_tensor": is_per_tensor(recipe),
        "inputs": experiment.inputs,
        "settings": _changed_settings(cfg, experiment.inputs),
        "protocol": task.protocol | {"rows": cfg.calibration.rows, "batch_size": task.batch_size},
        "versions": versions(cfg.model.library),
        "notes": [*task.notes, *label_notes, *details.get("notes", [])],
    }
    return record | against_float(record, scores, reference)


def _changed_settings(cfg: DictConfig, inputs: dict[str, Any]) -> dict[str, Any]:
    """Those that are not at their defaults, or at the preset's values."""
    defaults = settings.flattened(settings.read_yaml("config"))
    if cfg.model.label in settings.options_of("model"):
        defaults |= settings.flattened(settings.model_options(cfg.model.label), "model.")
    own = {key: value for key, value in settings.flattened(settings.plain(cfg)).items() if key in inputs}
    own |= {key: OmegaConf.select(cfg, key) for key in _PATHS}
    return {
        key: value
        for key, value in own.items()
        if value != defaults.get(key) and key not in (*_SHOWN_ELSEWHERE, "device")
    }
