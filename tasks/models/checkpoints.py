"""Find a model's weights and say exactly which they are, without importing torch."""

import json
import shutil
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import xxhash
from omegaconf import DictConfig

from quantlib.errors import unknown
from quantlib.files import atomic

from ..cache import FINETUNE_SETTINGS, cache_folder, finetuned_folder
from ..data.glue import task_name
from ..data.splits import stamp
from ..errors import Unavailable, first_line


@dataclass(frozen=True)
class Checkpoint:
    name: str  # for readers: a hub id, an address, or a local file's name
    revision: str  # the hub's commit, or a digest of the local files' sizes and times
    path: Path  # the file or folder of weights
    # A folder with the architecture and preprocessing, for a hub model whose weights `path` replaces.
    base: Path | None = None


def resolve(cfg: DictConfig, is_sample: bool) -> Checkpoint:
    model = cfg.model
    if model.checkpoint:
        path = Path(model.checkpoint).expanduser()
        if not path.exists():
            raise ValueError(f"model.checkpoint: no file or folder at {path}.")
        # timm knows its own architectures by name.
        is_built_in = model.library == "timm" and str(model.name).rpartition("/")[0] in ("", "timm")
        if path.is_file() and model.library in ("timm", "transformers") and not is_built_in:
            base = _named(str(model.name), model.revision, weights=False)
            own = _local(path)
            return Checkpoint(own.name, f"{own.revision}+{base.revision}", path, base.path)
        return _local(path)
    if model.get("finetuned") and not is_sample:
        return _finetuned(task_name(cfg.glue.task), cfg)
    if model.url:
        return _downloaded(model.url, cfg)
    if model.library in ("custom", "openmmlab"):
        raise ValueError("This model needs its weights: set model.checkpoint=PATH.")
    name = str(model.name)
    if model.library == "timm" and "/" not in name and not Path(name).is_dir():
        name = f"timm/{name if '.' in name else _with_default_tag(name)}"
    return _named(name, model.revision)


def _with_default_tag(architecture: str) -> str:
    import timm

    if architecture not in (known := timm.list_models()):
        raise unknown("timm model", architecture, known)
    if not timm.is_model_pretrained(architecture):
        raise ValueError(f"timm has no weights for {architecture}: set model.checkpoint=PATH.")
    return f"{architecture}.{timm.get_pretrained_cfg(architecture).tag}"


def _local(path: Path, name: str | None = None) -> Checkpoint:
    files = sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]
    return Checkpoint(name or path.resolve().name, xxhash.xxh3_64_hexdigest(repr([*map(stamp, files)]).encode()), path)


def _named(name: str, revision: str | None, weights: bool = True) -> Checkpoint:
    """A folder, or a hub id."""
    if Path(name).expanduser().is_dir():
        return _local(Path(name).expanduser())
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ValueError(f"model.name: no folder at {name}.")
    from .hub import snapshot

    folder = snapshot(name, revision, weights)
    return Checkpoint(name, folder.name, folder)


def _finetuned(task: str, cfg: DictConfig) -> Checkpoint:
    if (folder := finetuned_folder(task)).is_dir():
        name = f"{cfg.model.name}, fine-tuned locally on {task}"
        if (settings := folder / FINETUNE_SETTINGS).exists():
            name = "{base}, fine-tuned locally on {task} (rows: {rows:,}, epochs: {epochs})".format(
                task=task, **json.loads(settings.read_text())
            )
        return _local(folder, name)
    try:
        return _named(cfg.model.finetuned[task], None)
    except Unavailable as error:
        raise Unavailable(f'{error} Train one with: make finetune ARGS="finetune.tasks={task}"') from error


def _downloaded(url: str, cfg: DictConfig) -> Checkpoint:
    filename = url.rpartition("/")[2]
    by_hand = cfg.weights or (cfg.data.root and Path(cfg.data.root).expanduser().resolve().parent / "weights")
    if by_hand and (path := Path(by_hand).expanduser() / filename).is_file():
        return _local(path, url)
    path = cache_folder() / "weights" / xxhash.xxh3_64_hexdigest(url.encode()) / filename
    if not path.exists():
        try:
            with urllib.request.urlopen(url, timeout=20) as response, atomic(path) as draft:
                with draft.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if response.length:
                    raise OSError("the download ended early")
        except OSError as error:
            raise Unavailable(f"Cannot download {url} ({first_line(error)}).") from error
    return _local(path, url)
