"""Load a file of weights without running code from it."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import first_line
from . import old_checkpoints


def is_old_format(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def _read(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    if is_old_format(path):
        return old_checkpoints.read(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict, out of the wrappers that training scripts put around one."""
    try:
        stored = _read(path)
    except (pickle.UnpicklingError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"{path} is not a file of plain weights. Save model.state_dict(), or safetensors.") from error
    except (SafetensorError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"Cannot read {path}: {first_line(error)}") from error
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(wrapper), Mapping):
            stored = stored[wrapper]
    if not isinstance(stored, Mapping):
        raise ValueError(f"{path} holds a {type(stored).__name__}, not a state dict.")
    if all(key.startswith("module.") for key in stored):  # saved from DataParallel
        return {key.removeprefix("module."): value for key, value in stored.items()}
    return dict(stored)


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Refuse a partial match, which would score random weights."""
    try:
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise ValueError(f"{source} does not fit the model: {str(error).splitlines()[1].strip()}") from error
    tensors = model.state_dict(keep_vars=True)
    loaded = {id(tensors[key]) for key in weights if key in tensors}
    missing = [key for key in missing if id(tensors[key]) not in loaded and not key.endswith("num_batches_tracked")]
    if missing or unexpected:
        problem = f"it lacks {missing[0]}" if missing else f"the model has no {unexpected[0]}"
        raise ValueError(
            f"{source} does not fit the model: {problem} ({len(missing)} missing, {len(unexpected)} extra)."
        )
