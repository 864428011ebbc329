"""Fold each BatchNorm into the convolution that alone feeds it."""

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..plan.matrices import from_matrix, to_matrix, widened
from .dispatch import suspended, tensors_in
from .modules import set_parameter, standard_kind
from .wrapping import wrap


def _is_norm(module: nn.Module) -> bool:
    if module._forward_hooks or module._forward_pre_hooks:  # they would see other values
        return False
    return all(isinstance(getattr(module, name, None), Tensor) for name in ("running_mean", "running_var"))


def _affine(norm: Any) -> tuple[Tensor, Tensor]:
    gain = (widened(norm.running_var) + getattr(norm, "eps", 1e-5)).rsqrt()
    if getattr(norm, "weight", None) is not None:
        gain = gain * norm.weight
    offset = -norm.running_mean * gain
    return gain, offset if getattr(norm, "bias", None) is None else offset + norm.bias


def normalised(norm: nn.Module, x: Tensor) -> Tensor:
    gain, offset = (part.view(-1, *[1] * (x.ndim - 2)) for part in _affine(norm))
    return torch.addcmul(offset, x, gain).to(x.dtype)


def after_norm(norm: nn.Module, x: Tensor) -> Tensor:
    """What a norm does after normalising, such as timm's activation."""
    for child in norm.children():
        x = child(x)
    return x


class FoldFinder:
    """Told of every module's call and every read of a tensor, in all the batches, it finds the pairs that can fold."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._norms = {name for name, module in modules.items() if _is_norm(module)}
        kinds = {name: standard_kind(module) for name, module in modules.items() if self._norms}
        self._convolutions = {name for name, kind in kinds.items() if kind not in (None, "linear")}
        # None stands for anything but a norm, or anything but a convolution.
        self._readers: dict[str, set[str | None]] = defaultdict(set)
        self._feeders: dict[str, set[str | None]] = defaultdict(set)
        self._outputs: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._owners = {
            id(x): name
            for name in self._convolutions | self._norms
            for x in (*modules[name].parameters(recurse=False), *modules[name].buffers(recurse=False))
        }
        self._is_inside = False

    def _source(self, tensor: Tensor) -> str | None:
        reference, name = self._outputs.get(id(tensor), (None, None))
        return name if reference and reference() is tensor else None

    def note_use(self, values: Iterable[Any], reads_values: bool = True) -> None:
        """A folded norm has no tensors left, so even a look at their shapes rules it out."""
        for tensor in () if self._is_inside else tensors_in(*values):
            owner = self._owners.get(id(tensor))
            if owner in self._norms:
                self._feeders[owner].add(None)
            elif reads_values and (convolution := self._source(tensor) or owner) is not None:
                self._readers[convolution].add(None)

    def note_survivors(self) -> None:
        """An output that outlives the model's call has been returned or stored."""
        self.note_use([reference() for reference, _ in self._outputs.values()])
        self._outputs.clear()

    def run(self, name: str, forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_inside or not (name in self._convolutions or name in self._norms):
            return forward(*args, **kwargs)
        source = self._source(args[0]) if name in self._norms and len(args) == 1 and not kwargs else None
        if source is None:
            self.note_use((*args, *kwargs.values()))
        expected = self._folded_output(name, source, args[0]) if source and name not in self._feeders else None
        self._is_inside = True
        try:
            result = forward(*args, **kwargs)
        finally:
            self._is_inside = False
        if name in self._convolutions:
            self._outputs[id(result)] = weakref.ref(result), name
            return result
        is_affine = name in self._feeders or _agrees(expected, result)  # one check of each norm is enough
        self._feeders[name].add(source if is_affine else None)
        if source is not None:
            self._readers[source].add(name)
        return result

    @suspended()
    def _folded_output(self, norm: str, convolution: str, x: Tensor) -> Tensor | None:
        rank = self._modules[convolution].weight.ndim
        if x.ndim != rank:
            return None
        try:
            return after_norm(self._modules[norm], normalised(self._modules[norm], x[:2]))
        except (RuntimeError, TypeError) as error:  # its children are not simply what comes next
            if isinstance(error, torch.OutOfMemoryError) or "memory" in str(error):
                raise
            return None

    def folds(self) -> dict[str, str]:
        """Each convolution's BatchNorm, where they pair one to one and folding keeps the output."""
        pairs = {name: next(iter(norms)) for name, norms in self._readers.items() if len(norms) == 1}
        return {name: norm for name, norm in pairs.items() if norm is not None and self._feeders[norm] == {name}}


@suspended()
def _agrees(expected: Tensor | None, result: Any) -> bool:
    if expected is None or not isinstance(result, Tensor) or expected.shape != result[:2].shape:
        return False
    tolerance = max(1e-4, 8 * torch.finfo(result.dtype).eps)
    return not result.numel() or bool((expected - result[:2]).abs().max() <= tolerance * expected.abs().max())


@torch.no_grad()
def folded_parameters(convolution: Any, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """The weight and the bias of the pair as one convolution."""
    (gain, offset), kind, weight = _affine(norm), standard_kind(convolution) or "", convolution.weight
    matrix = to_matrix(weight, kind, convolution.groups) * gain.view(convolution.groups, -1, 1)
    bias = offset if convolution.bias is None else offset + convolution.bias * gain
    return from_matrix(matrix, kind, weight.shape).contiguous().to(weight.dtype), bias.to(weight.dtype)


def fold(model: nn.Module, folds: Mapping[str, str]) -> None:
    """In place. Each norm stays, without its tensors, so that the model can still read its other attributes."""
    pairs = [_Pair(*names) for names in folds.items()]
    for pair in pairs:
        convolution, norm = model.get_submodule(pair.convolution), model.get_submodule(pair.norm)
        weight, bias = folded_parameters(convolution, norm)
        set_parameter(convolution, "weight", weight)
        set_parameter(convolution, "bias", bias)
        for tensors in (norm._parameters, norm._buffers):
            tensors.update(dict.fromkeys(tensors))  # type: ignore[arg-type]
        norm.__dict__["track_running_stats"] = False
        wrap(convolution, _FoldedHalf(pair, is_norm=False))
        wrap(norm, _FoldedHalf(pair, is_norm=True))
    if folds:
        wrap(model, partial(_check_pairs, pairs))


@dataclass(frozen=True, eq=False)  # another model's pair may have the same names
class _Pair:
    convolution: str
    norm: str


class _Unpaired(threading.local):
    calls: Counter[_Pair] | None = None  # of each convolution, less its norm's, in the model's current call


_unpaired = _Unpaired()


@dataclass(frozen=True)
class _FoldedHalf:
    pair: _Pair
    is_norm: bool

    def __call__(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and _unpaired.calls is not None:
            _unpaired.calls[self.pair] += -1 if self.is_norm else 1
        return after_norm(module, *args, **kwargs) if self.is_norm else forward(*args, **kwargs)


def _check_pairs(
    pairs: list[_Pair], model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Refuse the result of a path, unseen in calibration, on which a folded pair does not run together."""
    if torch.compiler.is_dynamo_compiling():
        return forward(*args, **kwargs)
    outer, calls = _unpaired.calls, Counter[_Pair]()
    _unpaired.calls = calls
    try:
        output = forward(*args, **kwargs)
    finally:
        _unpaired.calls = outer
    for pair in pairs:
        if calls[pair]:
            raise ValueError(
                f"{pair.norm!r} is folded into {pair.convolution!r}, but this call ran one without the other, "
                "as no calibration batch did. Calibrate on such a call too, or with fold=False."
            )
    return output
