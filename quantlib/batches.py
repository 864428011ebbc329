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


@dataclass(frozen=True)
class Feed:
    """How to run a batch, and which of its positions count."""

    forward: ForwardFunction = call_model
    mask: str | MaskFunction | None = "attention_mask"
    samples: int | None = None

    def mask_of(self, batch: Any) -> Tensor | None:
        """(batch, positions) booleans, or None if every position counts."""
        if callable(self.mask):
            mask = self.mask(batch)
        elif isinstance(batch, Mapping) and self.mask in batch:
            mask = batch[self.mask]
        elif self.mask in (None, Feed.mask):
            return None
        else:
            raise ValueError(f"The batch has no entry {self.mask!r} to use as a mask.")
        if mask is None or (mask := torch.as_tensor(mask)).ndim != 2 or mask.all():
            return None
        return mask != 0


def unpadded(x: Tensor, mask: Tensor | None, time_first: bool = False) -> Tensor:
    """x as (rows, features), without the positions that the mask rules out if x's leading axes match it."""
    if mask is not None:
        for layout in (mask.T,) if time_first else (mask, mask.T):
            if (x.ndim > 2 and x.shape[:2] == layout.shape) or x.shape[:-1] == (layout.numel(),):
                x = x.reshape(layout.numel(), -1, x.shape[-1])[layout.flatten().to(x.device)]
                break
    return x.reshape(-1, x.shape[-1])


def unpadded_heads(x: Tensor, mask: Tensor | None, token_axis: int) -> Tensor:
    """The same for a factor of attention, whose heads follow the batch axis or are merged into it."""
    if mask is None or x.ndim < 3 or x.shape[token_axis] != mask.shape[1] or x.shape[:-2].numel() % len(mask):
        return x.reshape(-1, x.shape[-1])
    x = x.reshape(len(mask), -1, *x.shape[-2:])
    return unpadded(x.movedim(token_axis, 1), mask)
