"""Read the configuration, and check its values before any download or long work."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import yaml
from omegaconf import DictConfig, OmegaConf

import quantlib_conf
from quantlib.errors import unknown
from quantlib.evaluation.answer import check_tolerance
from quantlib.recipes import RECIPE_NAMES, Recipe, get_recipe
from quantlib_conf.format import register

CONF = Path(quantlib_conf.__file__).parent
TASKS = ("classification", "detection", "segmentation", "text", "perplexity", "text_features", "image_features")
_PATHS = ("data.root", "data.path", "data.calibration_path", "model.checkpoint", "weights", "liberty")
_CHOICES = {
    "dtype": ("float32", "float16", "bfloat16"),
    "model.library": ("timm", "transformers", "openmmlab", "custom"),
    "model.task": (None, *TASKS),
    "lm.blank_lines": (True, False),
    "lm.by_block": (None, True, False),
    "backend": (None, "mac", "simulate", "integer", "tensor_cores"),
    "search": ("sampled", "exhaustive"),
}
# key: (least, most, whether null is allowed)
_COUNTS = {
    "seed": (0, 2**32 - 1, False),
    "seeds": (1, 100, False),
    "sensitivity.samples": (0, 10**5, True),
    "workers": (0, 256, True),
    "calibration.samples": (1, 10**7, False),
    "calibration.rows": (1, 2**20, False),
    "eval.limit": (1, 10**9, True),
    "eval.batch_size": (1, 2**16, True),
    "eval.resamples": (1, 10**5, False),
    "glue.length": (4, 2**20, True),
    "lm.limit": (1, 10**9, True),
    "lm.samples": (1, 10**7, True),
    "lm.questions": (1, 10**9, True),
    "lm.window": (2, 2**20, False),
}
_BUDGET = ("bits", "max_drop", "input_bits")
DEFAULT_MODEL = "resnet18"
EXPORTS = ("safetensors", "onnx", "compressed_tensors")
_TARGETS = {"onnx": "onnx", "compressed_tensors": "vllm"}  # by export


@cache
def read_yaml(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / f"{name}.yaml").read_text(encoding="utf-8"))


def compose(overrides: list[str]) -> DictConfig:
    """The configuration that a command line with these overrides would give."""
    register()
    with hydra.initialize_config_module("quantlib_conf"):
        return hydra.compose("config", overrides)


def options_of(group: str) -> list[str]:
    return list(RECIPE_NAMES) if group == "format" else sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def table_options(table: str) -> dict[str, Any]:
    """A file that also changes other settings has the table's own under `table`."""
    options = read_yaml(f"table/{table}")
    return options.get("table", options)


def model_options(model: str) -> dict[str, Any]:
    """Of a preset, or of a user's own file in the same form."""
    if model.endswith((".yaml", ".yml")):
        try:
            return dict(plain(OmegaConf.load(Path(model).expanduser())))
        except yaml.YAMLError as error:
            raise ValueError(f"Cannot read {model}: {' '.join(str(error).split())}") from error
    if model not in options_of("model"):
        raise unknown("model", model, options_of("model"))
    return read_yaml(f"model/{model}")


def check(cfg: DictConfig) -> None:
    for key in ("name", "_target_"):
        if OmegaConf.is_missing(cfg.model, key):
            raise ValueError(f"This model needs model.{key}=...")
    _check_choices(cfg)
    _check_numbers(cfg)
    _check_gate(cfg)
    _check_backend(cfg)
    for key in _PATHS:
        if value := OmegaConf.select(cfg, key):
            _check_path(key, Path(str(value)).expanduser())
    for key in ("text", "label"):
        if cfg.data[key] is not None and not (cfg.data.path or cfg.data.calibration_path):
            raise ValueError(f"data.{key} names a column of your own file, so it needs data.path=FILE.")


def _check_choices(cfg: DictConfig) -> None:
    for key, choices in _CHOICES.items():
        if (value := OmegaConf.select(cfg, key)) not in choices:
            raise unknown(key, value, [str(own) for own in choices if own is not None])
    if not re.fullmatch(r"auto|cpu|(cuda|mps|xpu)(:\d+)?", str(cfg.device)):
        raise unknown("device", cfg.device, ("auto", "cpu", "cuda", "cuda:0", "mps", "xpu"))
    for kind in exports(cfg):
        if kind not in EXPORTS:
            raise unknown("export", kind, EXPORTS)
    if _TARGETS.keys() <= set(exports(cfg)):
        raise ValueError("onnx and compressed_tensors need different plans. Export them in two runs.")
    if not (cfg.lm.tasks is None or OmegaConf.is_list(cfg.lm.tasks)):
        raise ValueError(f"lm.tasks must be a list in brackets, as in lm.tasks=[{cfg.lm.tasks}].")
    labels = cfg.model.labels
    if not OmegaConf.is_list(labels) and labels not in (None, "sorted", "numbers"):
        raise ValueError(f"model.labels must be a list of names in brackets, sorted or numbers, not {labels!r}.")


def _check_numbers(cfg: DictConfig) -> None:
    for key, (least, most, is_optional) in _COUNTS.items():
        value = OmegaConf.select(cfg, key)
        if value is None and is_optional:
            continue
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"{key} must be a whole number from {least} to {most:,}, not {value!r}.")
    if not isinstance(cfg.eval.memory_gb, int | float):
        raise ValueError(f"eval.memory_gb must be a number, not {cfg.eval.memory_gb!r}.")


def _check_gate(cfg: DictConfig) -> None:
    for key in ("tolerance", "gate.max_drop", "gate.max_regression", "gate.max_error_growth"):
        check_tolerance(key, OmegaConf.select(cfg, key))
    if not isinstance(cfg.gate["update"], bool) or cfg.gate.max_regression is None:
        raise ValueError("gate.update must be true or false, and gate.max_regression a number.")
    for key in ("update", "max_regression", "max_error_growth"):
        if cfg.gate.baseline is None and cfg.gate[key] != read_yaml("config")["gate"][key]:
            raise ValueError(f"gate.{key} needs gate.baseline=FILE.")


def _check_backend(cfg: DictConfig) -> None:
    if cfg.backend != "mac" and plain(cfg.unit) != read_yaml("config")["unit"]:
        raise ValueError("The settings under unit need backend=mac.")
    for key in ("lm.by_block", "lm.tasks", "format.max_drop") if cfg.backend else ():
        if OmegaConf.select(cfg, key) not in (None, False):
            raise ValueError(f"{key} runs on the default back end only. Leave out backend={cfg.backend}.")


def _check_path(key: str, path: Path) -> None:
    if path.exists():
        return
    siblings = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    nearest = get_close_matches(str(path), siblings, n=1, cutoff=0.85)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise ValueError(f"{key}: nothing at {path}.{hint}")


def exports(cfg: DictConfig) -> list[str]:
    return [cfg.export] if isinstance(cfg.export, str) else list(cfg.export or ())


def has_budget(cfg: DictConfig) -> bool:
    columns = plain(cfg.table.columns).values() if "table" in cfg else ()
    return any(
        own.get(key) is not None
        for own in (cfg.get("format", {}), *columns)
        if not isinstance(own, str)
        for key in _BUDGET
    )


def recipe_from(cfg: DictConfig, column: str | Mapping[str, Any] | None = None) -> Recipe:
    """The recipe that `format` names, or a table's column with the options set under `format`.

    Among several recipes, a budget is for `auto`, and the others are what it is compared with.
    """
    options = {key: value for key, value in plain(cfg.format).items() if value is not None}
    own = {"name": column} if isinstance(column, str) else dict(column or {})
    if str(own.get("name", "auto")).lower() != "auto":
        options = {key: value for key, value in options.items() if key not in _BUDGET}
    options |= own
    named = get_recipe(options.pop("name"))
    if named.is_float:
        return named
    for kind in set(exports(cfg)) & _TARGETS.keys():
        options.setdefault("target", _TARGETS[kind])
    recipe = get_recipe(named, **{"search": cfg.search, **options})
    is_random = any(variant.rounding == "stochastic" for variant in recipe.variants())
    return get_recipe(recipe, seed=cfg.seed) if is_random else recipe


def plain(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node


def flattened(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value under its dotted key, as the command line names it."""
    values: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, Mapping) and value:
            values |= flattened(value, f"{prefix}{key}.")
        else:
            values[f"{prefix}{key}"] = value
    return values
