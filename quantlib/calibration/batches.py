"""Feed a user's batches to a model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

ForwardFunction = Callable[[nn.Module, Any], Any]
MaskFunction = Callable[[Any], Tensor | None]
_LABEL_KEYS = {"label"}  # transformers' models take `labels`, from which some make their decoder's input


def _plain(batch: Any) -> Any:
    return dict(batch) if isinstance(batch, Mapping) else batch


def size_of(batch: Any) -> int:
    tensors = (leaf for leaf in tree_leaves(_plain(batch)) if isinstance(leaf, Tensor) and leaf.ndim)
    return next(map(len, tensors), len(batch) if isinstance(batch, list) else 1)


def limited(batches: Iterable[Any], samples: int | None) -> Iterator[Any]:
    """Stop at exactly `samples`, cutting the last batch short."""
    if not isinstance(batches, Iterable) or isinstance(batches, str):
        raise ValueError(f"batches must be an iterable of batches, not {type(batches).__name__}.")
    left = samples
    for batch in [batches] if isinstance(batches, Tensor | Mapping) else batches:
        size = size_of(batch)
        if left is not None and size >= left:
            yield batch if size == left else _first(batch, left, size)
            return
        if size:
            yield batch
        left = None if left is None else left - size


def _first(batch: Any, count: int, size: int) -> Any:
    def is_per_sample(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return len(value) == size and all(isinstance(item, str) for item in value)
        return isinstance(value, Tensor) and value.shape[:1] == (size,)

    return tree_map(
        lambda value: value[:count] if is_per_sample(value) else value, _plain(batch), is_leaf=is_per_sample
    )


def arguments_of(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}


def call_model(model: nn.Module, batch: Any) -> Any:
    args, kwargs = arguments_of(batch)
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(
            f"A batch does not fit the model's arguments ({error}). "
            "For (input, label) pairs, pass forward=lambda model, batch: model(batch[0])."
        ) from error
    if (parameter := next(model.parameters(), None)) is not None:
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(parameter.device), (args, kwargs))
    return model(*args, **kwargs)


def call_without_labels(model: nn.Module, batch: Any) -> Any:
    """Like `call_model`, leaving out the keys, or the last items, that the model has no use for."""
    parameters = inspect.signature(model.forward).parameters.values()
    if isinstance(batch, Mapping):
        takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters)
        wanted = batch.keys() - _LABEL_KEYS if takes_any else {own.name for own in parameters}
        return call_model(model, {key: value for key, value in batch.items() if key in wanted})
    if isinstance(batch, tuple | list) and not any(own.kind is own.VAR_POSITIONAL for own in parameters):
        positional = [own for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
        return call_model(model, batch[: len(positional)])
    return call_model(model, batch)


@dataclass(frozen=True)
class Feed:
    """How to run a batch, and which of its positions count."""

    forward: ForwardFunction = call_model
    mask: str | MaskFunction | None = "attention_mask"
    samples: int | None = None

    def __post_init__(self) -> None:
        if not (self.mask is None or isinstance(self.mask, str) or callable(self.mask)):
            raise ValueError("mask must be a key of the batch, or a function of it such as lambda batch: batch[1].")
        if self.samples is not None:
            check_count("samples", self.samples, least=1)

    def run(self, model: nn.Module, batch: Any) -> Any:
        """On a copy of the batch, since a model may change its input in place."""
        own = _plain(batch) if self.forward in (call_model, call_without_labels) else batch
        return self.forward(model, tree_map_only(Tensor, Tensor.clone, own))

    def mask_of(self, batch: Any) -> Tensor | None:
        """(batch, positions) booleans, or None if every position counts."""
        if callable(self.mask):
            return as_mask(self.mask(batch))
        if isinstance(batch, Mapping) and self.mask in batch:
            return as_mask(batch[self.mask])
        if self.mask not in (None, Feed.mask):
            raise ValueError(f"The batch has no entry {self.mask!r} to use as a mask.")
        return None


def as_mask(value: Any) -> Tensor | None:
    if value is None or (mask := torch.as_tensor(value)).ndim != 2 or mask.all():
        return None
    return mask != 0


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
