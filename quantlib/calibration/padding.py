"""Which rows of an activation are padding.

A shape alone cannot say: a decoder's tokens, or a model's learned queries, may be as many as the masked tokens. So
each tensor's descent from the masked input is followed, and wherever it is in doubt every row counts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ..interception.dispatch import tensors_in
from ..interception.operations import SIGNATURES
from .batches import as_mask

_REORDERINGS = {"transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "__get__", "einsum"}
_TURNED = -1  # among a tensor's sources: its first axis may no longer be the batch


class Descent(NamedTuple):
    sources: frozenset[int]  # the model's inputs that it was computed from, by number
    real_rows: Tensor | None = None  # of a matrix of tokens picked by index, as for a mixture's experts


_NO_DESCENT = Descent(frozenset())


class Padding:
    """For one batch."""

    def __init__(self, mask: Tensor | None) -> None:
        self._mask, self._has_started = mask, False
        self._masks: list[tuple[frozenset[int], Tensor]] = []  # each with the inputs that it belongs to
        self._descents: Any = WeakIdKeyDictionary()

    def start(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Take the sequences among the arguments of the first module that is called."""
        if self._has_started:
            return
        self._has_started = True
        if (mask := self._mask) is not None:
            tokens = kwargs.get("input_ids")
            if isinstance(tokens, Tensor) and tokens.shape == mask.shape:
                self._add(mask, [tokens], is_batch_first=True)
            else:
                self._add(mask, [x for x in tree_leaves((args, kwargs)) if _is_sequence(x, mask)])
        tokens, mask = kwargs.get("decoder_input_ids"), as_mask(kwargs.get("decoder_attention_mask"))
        if mask is not None and isinstance(tokens, Tensor):
            self._add(mask, [tokens], is_batch_first=True)

    def _add(self, mask: Tensor, sequences: list[Tensor], is_batch_first: bool = False) -> None:
        numbers = []
        for x in sequences:
            numbers.append(len(self._descents))
            is_square = mask.shape[0] == mask.shape[1] and x.is_floating_point()
            is_turned = not is_batch_first and (is_square or x.shape[:2] != mask.shape)
            self._descents[x] = Descent(frozenset([numbers[-1], *[_TURNED] * is_turned]))
        if numbers:
            self._masks.append((frozenset(numbers), mask))

    def _descent(self, x: Tensor) -> Descent:
        return self._descents.get(x, _NO_DESCENT)

    def follow(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if not self._masks or not (outputs := list(tensors_in(result))):
            return
        parents = _parents(func, list(tensors_in(*args, *kwargs.values())))
        if not (sources := frozenset().union(*(self._descent(x).sources for x in parents))):
            return
        name = getattr(func, "__name__", "")
        for output in outputs:
            is_turned = name in _REORDERINGS and output.stride()[:1] != parents[0].stride()[:1]
            real_rows = self._inherited_rows(name, args, parents, output) if output.ndim == 2 else None
            self._descents[output] = Descent(sources | {_TURNED} if is_turned else sources, real_rows)

    def _inherited_rows(self, name: str, args: Sequence[Any], parents: list[Tensor], output: Tensor) -> Tensor | None:
        is_gather = name == "__getitem__" or (name == "index_select" and args[1:2] == (0,))
        if is_gather and len(parents) == 2 and parents[0].ndim == 2:
            matrix, index = parents
            picks_rows = index.ndim == 1 and output.shape[1:] == matrix.shape[1:]
            real = self._real(matrix) if picks_rows else None
            return None if real is None else real.to(index.device)[index]
        known = (self._descent(x).real_rows for x in parents)
        return next((real for real in known if real is not None and len(real) == len(output)), None)

    def _mask_of(self, x: Tensor) -> Tensor | None:
        sources = self._descent(x).sources
        return next((mask for own, mask in self._masks if own <= sources), None)

    def _real(self, x: Tensor, time_first: bool = False) -> Tensor | None:
        """Which tokens of x are real, in the order of its first two axes, or of its rows."""
        descent = self._descent(x)
        if descent.real_rows is not None:
            return descent.real_rows
        if x not in self._descents and (whole := self._whole_matrix_of(x)) is not None:
            start = int(x.storage_offset() - whole.storage_offset()) // x.stride(0)
            real = self._descent(whole).real_rows
            return None if real is None else real[start : start + len(x)]
        if (mask := self._mask_of(x)) is None:
            return None
        layouts = [mask.T] if time_first else [mask, mask.T] if _TURNED in descent.sources else [mask]
        fitting = [own.flatten() for own in layouts if _has_tokens(x, own)]
        return torch.stack(fitting).any(0) if fitting else None

    def _whole_matrix_of(self, x: Tensor) -> Tensor | None:
        """The matrix that x is a run of rows of, as each expert's share of the sorted tokens is."""
        whole = x._base
        is_run = whole is not None and x.ndim == 2 and whole.shape[1:] == x.shape[1:] and whole.stride() == x.stride()
        return whole if is_run else None

    def rows(self, x: Tensor, time_first: bool = False) -> Tensor:
        """x as (rows, features), without its padding."""
        return _without(x, self._real(x, time_first) if self._masks else None)

    def rows_of_heads(self, x: Tensor, token_axis: int) -> Tensor:
        """The same for a factor of attention, whose heads follow the batch axis or are merged into it."""
        mask = self._mask_of(x)
        if mask is None or x.ndim < 3 or x.shape[token_axis] != mask.shape[1] or x.shape[:-2].numel() % len(mask):
            return _without(x, None)
        by_sample = x.reshape(len(mask), -1, *x.shape[-2:])
        if token_axis == -1:
            by_sample = by_sample.mT
        return _without(by_sample.transpose(1, 2), mask.flatten())


def _is_sequence(x: Any, mask: Tensor) -> bool:
    """Whether the mask could belong to x, and x is not that mask or its inverse."""
    if not isinstance(x, Tensor) or x.shape[:2] not in (mask.shape, mask.T.shape):
        return False
    is_like_a_mask = x.shape == mask.shape and len(x.unique()) == 2
    return not (is_like_a_mask and any((x != 0).equal(own.to(x.device)) for own in (mask, ~mask)))


def _parents(func: Any, tensors: list[Tensor]) -> list[Tensor]:
    """A product's rows are its left factor's. That keeps a decoder apart from the tokens that it attends to."""
    if func in SIGNATURES:
        _, names, (left, _) = SIGNATURES[func]
        return tensors[names.index(left) :][:1]
    return tensors[:1] if func in (functional.scaled_dot_product_attention, torch.einsum) else tensors


def _has_tokens(x: Tensor, mask: Tensor) -> bool:
    return (x.ndim > 2 and x.shape[:2] == mask.shape) or x.shape[:-1] == (mask.numel(),)


def _without(x: Tensor, real: Tensor | None) -> Tensor:
    if real is not None and x.numel():
        x = x.reshape(len(real), -1, x.shape[-1])[real.to(x.device)]
    return x.reshape(-1, x.shape[-1])
