"""Follow each convolution's output to the layers that read it, for a runtime that passes it on in integers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..interception.dispatch import Frame, Handler, address_of_sum, reads_values, suspended, tensors_in
from ..interception.folding import after_norm, normalised
from ..interception.operations import Call
from ..plan import Address
from .observers import Distribution, Observer
from .watching import Watcher

# Rounding before one of these gives the same as rounding after it.
_ORDER_KEEPING = {"max_pool1d", "max_pool2d", "max_pool3d", "contiguous", "clone", "dropout", "dropout2d"}
_UNBOUNDED = (-math.inf, math.inf)


@dataclass(eq=False)
class Flow:
    """The output of a convolution, or a sum of two flows, with any ReLUs and max pools behind it."""

    observer: Observer = field(default_factory=Observer)
    read_within: set[tuple[float, float]] = field(default_factory=set)  # the bounds that it has at each read

    @property
    def bounds(self) -> tuple[float, float]:
        """No reader can tell a value beyond these from the bound itself."""
        lows, highs = zip(*self.read_within or [_UNBOUNDED], strict=True)
        return min(lows), max(highs)

    def distribution(self) -> Distribution:
        whole = self.observer.distribution()
        values, (low, high) = whole.values.clamp(*self.bounds), whole.extremes
        peak = max(-max(low, self.bounds[0]), min(high, self.bounds[1]))
        batch_peaks = tuple(min(own, peak) for own in whole.batch_peaks)
        return replace(whole, values=values, peak=peak, batch_peaks=batch_peaks)


class _Tag(NamedTuple):
    source: Address
    bounds: tuple[float, float] = _UNBOUNDED


def _bounds_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[float, float] | None:
    """Of a ReLU, or of ReLU6 in any of its forms."""
    if name.rstrip("_") == "hardtanh":
        limits = dict(zip(("min_val", "max_val"), args[1:], strict=False)) | dict(kwargs)
        return (0, limits["max_val"]) if limits.get("min_val") == 0 and "max_val" in limits else None
    return {"relu": (0, math.inf), "relu6": (0, 6)}.get(name.rstrip("_"))


class FlowFinder(Handler):
    def __init__(self, watcher: Watcher, sources: Iterable[Address], folds: Mapping[str, str]) -> None:
        self.flows: dict[Address, Flow] = {}
        self.feeders: dict[Address, set[Address | None]] = {}  # the flows that reach each layer; None is any other
        self._watcher, self._sources, self._folds = watcher, set(sources), folds
        self._tags = WeakIdKeyDictionary()
        self._unfolded = WeakIdKeyDictionary()  # the outputs that await their BatchNorm
        self._batches = 0

    def run(self, batch: Any) -> None:
        output = self._watcher.run_with(self, batch)
        self._read(*self._tags.keys())  # what outlives the call has been returned or stored
        self._tags.clear()
        self._batches += 1
        del output

    def parameter_name(self, tensor: Tensor) -> str | None:
        return self._watcher.parameter_name(tensor)

    def _start(self, address: Address, output: Tensor) -> None:
        with suspended():
            values = output.movedim(1, -1).reshape(-1, output.shape[1])
            self.flows.setdefault(address, Flow()).observer.add(values, self._batches)
        self._tags[output] = _Tag(address)

    def _read(self, *values: Any) -> None:
        for tag in filter(None, map(self._tags.get, tensors_in(*values))):
            self.flows[tag.source].read_within.add(tag.bounds)

    def multiply(self, frame: Frame, address: Address, call: Call) -> Tensor:
        self._read(*call.arguments.values())
        tag, output = self._tags.get(call.input), call.run(call.input, call.weight)
        self.feeders.setdefault(address, set()).add(tag and tag.source)
        if address in self._sources and output.numel():
            if frame.name in self._folds:
                self._unfolded[output] = address
            else:
                self._start(address, output)
        return output

    def module(self, frame: Frame, forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if frame.name not in self._folds.values() or (address := self._unfolded.get(args[0])) is None:
            return forward(*args, **kwargs)
        norm: nn.Module = self._watcher.modules[frame.name or ""]
        with suspended():
            output = normalised(norm, args[0])
        self._start(address, output)
        return after_norm(norm, output)

    def other(self, frame: Frame, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        self._watcher.prepare_view(name, args)
        result = func(*args, **kwargs)
        address, tags = address_of_sum(frame, func, args, kwargs), [*map(self._tags.get, tensors_in(*args[:2]))]
        tag = tags[0] if tags and isinstance(result, Tensor) else None
        if tag and (bounds := _bounds_of(name, args, kwargs)):
            self._tags[result] = _Tag(tag.source, (0, min(bounds[1], tag.bounds[1])))
        elif tag and name in _ORDER_KEEPING and not kwargs.get("training"):
            self._tags[result] = tag
        elif reads_values(func, result):
            self._read(*args, *kwargs.values())
            if isinstance(result, Tensor):
                self._tags.pop(result, None)  # it was changed in place
            if address and all(tags) and result.numel():
                self._start(address, result)
        return result


@torch.no_grad()
def find_flows(
    watcher: Watcher, sources: Iterable[Address], folds: Mapping[str, str], batches: Iterable[Any]
) -> FlowFinder:
    finder = FlowFinder(watcher, sources, folds)
    for batch in batches:
        finder.run(batch)
    if not finder.feeders:
        raise ValueError("The batches are empty. An iterator that calibration used up cannot be read again.")
    return finder
