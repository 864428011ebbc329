"""Digests of the code behind a result: quantlib's own, and that of a user's model."""

import ast
import json
import os
import site
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

import quantlib
import quantlib_conf
from quantlib.files import write_text

from .. import digests

_ROOTS = Path(quantlib.__file__).parent, Path(__file__).parents[1]
_STARTED = time.time()
_WITHOUT_EFFECT_ON_SCORES = ("cli", "reports", "export", "rtl")


def of_quantlib() -> str:
    files = [path for root in _ROOTS for path in sorted(root.rglob("*.py"))]
    return digests.of_code([path for path in files if path.parent.name not in _WITHOUT_EFFECT_ON_SCORES])


def of_model(model: DictConfig) -> str:
    """Of the user's config file, module or package that defines the model. Empty for a model that has none."""
    if model.library == "openmmlab" and (config := Path(model.name).expanduser()).is_file():
        return digests.of_code([*_with_bases(config)])
    target = model.get("_target_")
    if not target or target.startswith("quantlib_tasks."):
        return ""
    if "" not in sys.path:
        sys.path.append("")  # so that a model in the current folder can be named
    if (spec := find_spec(top := target.partition(".")[0])) is None:
        raise ValueError(f"model._target_: there is no module named {top!r} here or among the installed ones.")
    folders = spec.submodule_search_locations or []
    files = [path for folder in folders for path in sorted(Path(folder).rglob("*.py"))] or [Path(str(spec.origin))]
    return digests.of_code([path for path in files if path.is_file()])


def _with_bases(config: Path) -> Iterator[Path]:
    """An OpenMMLab config, and the files that it inherits from through `_base_`."""
    yield config
    with suppress(SyntaxError):  # mmengine will say what is wrong
        for node in ast.parse(config.read_bytes()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "_base_":
                names = [own.value for own in ast.walk(node.value) if isinstance(own, ast.Constant)]
                bases = [config.parent / str(name) for name in names]
                yield from (path for base in bases if base.is_file() for path in _with_bases(base))


class Imports:
    """The user's own modules that a model has been seen to load. Only running it shows them, so they are kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: list[str] = []
        with suppress(OSError, ValueError):
            self.files = json.loads(path.read_text(encoding="utf-8"))

    def digest(self) -> str:
        return digests.of_code([path for path in map(Path, self.files) if path.is_file()])

    def add_loaded(self) -> None:
        self.files = sorted({*self.files, *_loaded_files()})
        write_text(self.path, json.dumps(self.files))


def _loaded_files() -> Iterator[str]:
    """Those of all modules but Python's, quantlib's and the installed ones. Relative, so that a project can move."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    others = tuple(f"{folder}{os.sep}" for folder in (*folders, *_ROOTS, *quantlib_conf.__path__))
    for name, module in list(sys.modules.items()):
        file: Any = getattr(module, "__dict__", {}).get("__file__")  # asking a lazy module would load it
        is_foreign = isinstance(file, str) and not name.startswith("__") and not file.startswith(others)
        if is_foreign and not _is_generated(Path(file)):
            yield os.path.relpath(file)


def _is_generated(file: Path) -> bool:
    """torch writes modules to temporary folders as it runs."""
    return not file.is_file() or (file.stat().st_ctime > _STARTED and not file.resolve().is_relative_to(Path.cwd()))
