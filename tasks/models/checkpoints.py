"""Find a model's weights and say exactly which they are, without importing torch."""

import json
import re
import shutil
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import xxhash
from omegaconf import DictConfig

from quantlib.errors import unknown
from quantlib.files import atomic

from .. import digests
from ..cache import FINETUNE_SETTINGS, cache_folder, finetuned_folder
from ..data.glue import task_name
from ..errors import Unavailable, first_line

# What a trainer or a person leaves beside a model. An optimizer's state is twice the size of the weights.
_NOT_THE_MODEL = re.compile(r"\..*|.*\.(md|log)|(optimizer|scheduler|scaler|rng_state.*)\.pth?")
# torch.hub and OpenMMLab end a file's name with the first digits of its SHA-256. Eight decimal digits may be a date.
_CHECKSUM_IN_NAME = re.compile(r"-(?!(?:19|20)\d{6}\.)([0-9a-f]{8,64})\.\w+$")
_REMEDY = (
    "The weights could not be downloaded. The `reason` column of the table's CSV has each file's address: "
    "put the files in a folder, and add weights=FOLDER."
)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # for readers: a hub id, an address, or a local file's name
    revision: str  # the hub's commit, or a digest of the local files' content
    path: Path  # the file or folder of weights
    # A folder with the architecture and preprocessing, for a hub model whose weights `path` replaces.
    base: Path | None = None


def resolve(cfg: DictConfig, is_sample: bool) -> Checkpoint:
    model = cfg.model
    if model.checkpoint:
        path = Path(model.checkpoint).expanduser()
        if not path.exists():
            raise ValueError(f"model.checkpoint: no file or folder at {path}.")
        if model.sha256 and not (path.is_file() and _has_checksum(path, str(model.sha256).lower())):
            raise ValueError(f"model.checkpoint is not a file whose SHA-256 starts with {model.sha256}.")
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
    files = _model_files(path) if path.is_dir() else [path]
    names = [file.name for file in files if file != path]
    return Checkpoint(name or path.resolve().name, digests.of_data(names, digests.of_files(files)), path)


def _model_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.is_file() and not _NOT_THE_MODEL.fullmatch(file.name))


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
    filename = urllib.parse.urlsplit(url).path.rpartition("/")[2]
    in_name = _CHECKSUM_IN_NAME.search(filename)
    checksum = str(cfg.model.sha256 or (in_name[1] if in_name else "")).lower()
    by_hand = cfg.weights or (cfg.data.root and Path(cfg.data.root).expanduser().resolve().parent / "weights")
    if by_hand and (path := Path(by_hand).expanduser() / filename).is_file():
        if not _has_checksum(path, checksum):
            raise ValueError(f"{path} is not the published file, whose SHA-256 starts with {checksum}. Fetch it again.")
        return _local(path, url)
    path = cache_folder() / "weights" / xxhash.xxh3_64_hexdigest(url.encode()) / filename
    if not path.exists() or not _has_checksum(path, checksum):
        _download(url, path, checksum)
    return _local(path, url)


def _has_checksum(path: Path, first_digits: str) -> bool:
    return not first_digits or digests.sha256(path).startswith(first_digits)


def _download(url: str, path: Path, checksum: str) -> None:
    try:
        with urllib.request.urlopen(url, timeout=20) as response, atomic(path) as draft:
            if response.headers.get_content_type() == "text/html":
                raise OSError("the address gives a web page")
            with draft.open("wb") as file:
                shutil.copyfileobj(response, file)
            if response.length:
                raise OSError("the download ended early")
            if not _has_checksum(draft, checksum):
                raise OSError(f"it gives another file than the one whose SHA-256 starts with {checksum}")
    except OSError as error:
        raise Unavailable(f"Cannot download {url} ({first_line(error)}).", _REMEDY) from error
