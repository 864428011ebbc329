"""Fetch a model from the Hugging Face hub, which is asked only for what its cache lacks."""

from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError, IncompleteSnapshotError
from huggingface_hub.utils import httpx

from ..errors import Unavailable

_SETTINGS, _WEIGHTS, _OLDER_WEIGHTS = ["*.json", "*.txt", "*.model"], "*.safetensors", "pytorch_model*.bin"
_FAILURES = (OSError, httpx.HTTPError)


def snapshot(name: str, revision: str | None, weights: bool) -> Path:
    """The model's folder in the cache, which is named after its commit."""
    try:
        return _fetch(name, revision, weights)
    except _FAILURES as error:
        raise Unavailable(f"Cannot fetch {name} from the Hugging Face hub ({type(error).__name__}).") from error


def _fetch(name: str, revision: str | None, weights: bool) -> Path:
    download = partial(hub.snapshot_download, name, ignore_patterns=["*/*"])
    wanted = [*_SETTINGS, _WEIGHTS] if weights else _SETTINGS
    try:
        folder = Path(download(revision=revision, allow_patterns=wanted, local_files_only=True))
        hub.get_cached_repo_tree(name, revision=folder.name)
    except CachedRepoTreeNotFoundError:
        # timm and transformers cache single files with no listing, and the folder then passes for whole.
        try:
            # One try, since a listing is retried for half a minute.
            hub.HfApi().model_info(name, revision=folder.name, timeout=10)
        except _FAILURES:
            has_weights = any(folder.glob(_WEIGHTS)) or any(folder.glob(_OLDER_WEIGHTS))
            if (folder / "config.json").exists() and (has_weights or not weights):
                return folder
            raise
        download(revision=folder.name, allow_patterns=wanted)
    except IncompleteSnapshotError as error:
        folder = Path(download(revision=Path(error.snapshot_path).name, allow_patterns=wanted))
    except OSError:
        folder = Path(download(revision=revision, allow_patterns=wanted))
    if weights and not any(folder.glob(_WEIGHTS)):
        try:
            download(revision=folder.name, allow_patterns=_OLDER_WEIGHTS, local_files_only=True)
        except IncompleteSnapshotError:
            download(revision=folder.name, allow_patterns=_OLDER_WEIGHTS)
    return folder
