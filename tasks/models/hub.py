"""Fetch a model from the Hugging Face hub, which is asked only for what its cache lacks."""

import json
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub

from quantlib.files import write_text

from ..cache import cache_folder
from ..errors import Unavailable

_SETTINGS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja")
_WEIGHTS, _OLDER_WEIGHTS = "*.safetensors", "pytorch_model*.bin"
_REMEDY = (
    "The weights could not be fetched from the Hugging Face hub. "
    "Run again when it can be reached, or give a copy: model=NAME model.checkpoint=FOLDER."
)
_USUAL_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def snapshot(name: str, revision: str | None, weights: bool) -> Path:
    """The model's folder in the cache, which is named after its commit."""
    try:
        return _fetch(name, revision, weights)
    except Exception as error:  # each major version of the client raises another HTTP library's errors
        raise Unavailable(
            f"Cannot fetch {name} from the Hugging Face hub ({type(error).__name__}).", _REMEDY
        ) from error


def _fetch(name: str, revision: str | None, weights: bool) -> Path:
    cached = (hub.try_to_load_from_cache(name, filename, revision=revision) for filename in _USUAL_FILES)
    folder = next((Path(path).parent for path in cached if isinstance(path, str)), None)
    try:
        filenames = _listing(name, folder.name if folder else revision)
    except Exception:
        if folder and _is_usable(folder, weights):
            return folder
        raise
    for filename in _wanted(filenames, weights):
        if not (folder and (folder / filename).exists()):
            folder = Path(hub.hf_hub_download(name, filename, revision=folder.name if folder else revision)).parent
    if folder is None:
        raise FileNotFoundError(name)
    return folder


def _listing(name: str, revision: str | None) -> list[str]:
    """timm and transformers cache single files, so only a listing tells whether a folder is whole."""
    with suppress(OSError, ValueError):
        return json.loads((cache_folder() / "listings" / f"{revision}.json").read_text(encoding="utf-8"))
    model = hub.HfApi().model_info(name, revision=revision, timeout=10)
    filenames = [file.rfilename for file in model.siblings or () if "/" not in file.rfilename]
    with suppress(OSError):
        write_text(cache_folder() / "listings" / f"{model.sha}.json", json.dumps(filenames))
    return filenames


def _wanted(filenames: list[str], weights: bool) -> list[str]:
    has_safetensors = any(fnmatch(filename, _WEIGHTS) for filename in filenames)
    patterns = (*_SETTINGS, _WEIGHTS if has_safetensors else _OLDER_WEIGHTS) if weights else _SETTINGS
    return [filename for filename in filenames if any(fnmatch(filename, pattern) for pattern in patterns)]


def _is_usable(folder: Path, weights: bool) -> bool:
    has_weights = any(folder.glob(_WEIGHTS)) or any(folder.glob(_OLDER_WEIGHTS))
    return (folder / "config.json").exists() and (has_weights or not weights)
