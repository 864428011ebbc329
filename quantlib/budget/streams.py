"""Run one model as its float self, or as far as it has been quantized, and take rows from chosen layers."""

import math
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..calibration import Calibration
from ..calibration.sampling import Patches
from ..calibration.taps import patches_of
from ..interception.dispatch import SUMS
from ..interception.modules import close_fast_paths
from ..interception.operations import Call
from ..plan import Site
from ..runtime.routing import route
from ..runtime.simulate import Simulation
from ..sequential.stages import forget_inputs, run_stage

_ROWS_PER_COLUMN, _LEAST_ROWS = 32, 1 << 14
Outputs = dict[str, Tensor]  # some rows of each layer's, in one batch


class _Done(Exception):
    pass


class _Tap(Simulation):
    def __init__(self, site: Site, streams: "Streams", is_waiting: bool) -> None:
        """A site that is waiting has its input decided, and its weight still in float."""
        super().__init__(replace(site, owns_weight=False, weight=None if is_waiting else site.weight), None)
        self._streams = weakref.proxy(streams)  # a cycle would keep each stage in memory
        self._rounded: Tensor | None = None

    def settle(self, site: Site) -> None:
        self.site = replace(site, owns_weight=False)

    def _round_weight(self, call: Call) -> Tensor:
        if self.site.codes is None:
            return super()._round_weight(call)
        self._rounded = super()._round_weight(call) if self._rounded is None else self._rounded
        return self._rounded

    def run_call(self, call: Call) -> Tensor:
        recorder = self._streams.recorder
        recorder.before_layer()
        output = super().run_call(call) if recorder.is_quantized else call.run(call.input, call.weight)
        recorder.after_layer(self, call, output)
        return output


class _Recorder(TorchFunctionMode):
    """For one batch. An output that goes straight into a residual sum is taken as that sum."""

    def __init__(self, shares: Mapping[str, float], is_quantized: bool, number: int, mask: Tensor | None) -> None:
        super().__init__()
        self.is_quantized, self.inputs, self.outputs = is_quantized, Outputs(), Outputs()
        self._shares, self._number, self._mask = shares, number, mask
        self._last: tuple[str, Tensor, Callable[[Tensor], Tensor]] | None = None

    def before_layer(self) -> None:
        self._last = None
        if self._shares and len(self.outputs) == len(self._shares):
            raise _Done

    def after_layer(self, tap: _Tap, call: Call, output: Tensor) -> None:
        if (layer := tap.site.layer) not in self._shares or layer in self.outputs:
            return
        axis = call.channel_axis
        chosen = self._chosen(output, axis, self._shares[layer])

        def rows_of(y: Tensor) -> Tensor:
            return y.movedim(axis, -1).reshape(-1, y.shape[axis])[torch.from_numpy(chosen)].float()

        if self.is_quantized:
            x = tap.round_input(call.input, axis)
            is_linear = call.kind == "linear"
            patches = (
                Patches.of_rows(x.reshape(-1, x.shape[-1])) if is_linear else patches_of(call._replace(input=x), output)
            )
            self.inputs[layer] = patches.take(chosen)
        self.outputs[layer], self._last = rows_of(output), (layer, output, rows_of)

    def _chosen(self, output: Tensor, axis: int, share: float) -> np.ndarray:
        """The same positions in both streams, and none of padding."""
        positions = np.arange(output.numel() // output.shape[axis])
        if self._mask is not None and axis == -1 and self._mask.shape == output.shape[:-1]:
            positions = positions[self._mask.flatten().numpy(force=True)]
        count = min(math.ceil(share * len(positions)), len(positions))
        return np.sort(np.random.default_rng(self._number).choice(positions, count, replace=False))

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._last and func in SUMS and not kwargs:
            layer, output, rows_of = self._last
            if any(x is output for x in args) and result.shape == output.shape:
                self.outputs[layer], self._last = rows_of(result), None
        return result


class Streams:
    def __init__(
        self,
        model: nn.Module,
        sites: Iterable[Site],
        waiting: Collection[str],
        calibration: Calibration,
        batches: Sequence[Any],
        folder: Path,
    ) -> None:
        """It takes over `model`, which is folded, or is one stage. `folder` has the activations between stages."""
        assert calibration.watcher is not None
        self._model, self._batches, self._folder = model, batches, folder
        self._feed, self._samples = calibration.watcher.feed, calibration.samples
        self._taps = {
            own.layer: _Tap(own, self, own.layer in waiting) for own in sites if own.address.kind != "activation"
        }
        route(model, self._taps.values())
        close_fast_paths(model)
        for module in model.modules() if calibration.channels_last else ():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def settle(self, site: Site) -> None:
        self._taps[site.layer].settle(site)

    def _all_rows(self, site: Site) -> float:
        return self._samples * self._taps[site.layer].site.macs / self._taps[site.layer].site.weights

    def rows_of(self, site: Site) -> int:
        return int(min(self._all_rows(site), max(_ROWS_PER_COLUMN * site.reduction, _LEAST_ROWS)))

    def _folder_of(self, is_quantized: bool) -> Path:
        return self._folder / ("quantized" if is_quantized else "float")

    def _run(self, number: int, layers: Iterable[str], is_quantized: bool) -> _Recorder:
        sites, batch = [self._taps[layer].site for layer in layers], self._batches[number]
        shares = {site.layer: (self.rows_of(site) + 1) / self._all_rows(site) for site in sites}
        if relay := self._model.__dict__.get("quantlib_relay"):
            relay.folder = self._folder_of(is_quantized)
        self.recorder = _Recorder(shares, is_quantized, number, self._feed.mask_of(batch))
        with suppress(_Done), self.recorder:
            run_stage(self._model, self._feed.run, batch, number)
        return self.recorder

    def float_outputs(self, layers: list[str]) -> list[Outputs]:
        return [self._run(number, layers, False).outputs for number in range(len(self._batches))]

    def compare(
        self, listeners: Mapping[tuple[str, ...], Callable[[Tensor, Tensor], None]], exact: list[Outputs]
    ) -> None:
        """Tell each set of layers' listener their input rows in the quantized stream, and what their outputs lack."""
        for number, targets in enumerate(exact):
            found = self._run(number, [layer for layers in listeners for layer in layers], True)
            for layers, listener in listeners.items():
                if (rows := found.inputs.get(layers[0])) is not None and len(rows):
                    lacking = [self._lacking(layer, targets.pop(layer, None), found.outputs[layer]) for layer in layers]
                    listener(rows, torch.cat(lacking, 1))

    def _lacking(self, layer: str, exact: Tensor | None, own: Tensor) -> Tensor:
        """A mixture may send other tokens to an expert in each stream, and then there is nothing to compare."""
        if exact is None or exact.shape != own.shape or self._taps[layer].site.address.is_stacked:
            return torch.zeros_like(own)
        return exact - own

    def hand_on(self) -> None:
        """Take both streams to the next stage."""
        relay = self._model.__dict__["quantlib_relay"]
        for is_quantized in (False, True):
            folder = self._folder_of(is_quantized)
            for number in range(len(self._batches)):
                # The float stream does not change, and has most often reached the block's end already.
                if is_quantized or not replace(relay, folder=folder, batch=number).path(relay.stage + 1).exists():
                    self._run(number, (), is_quantized)
            forget_inputs(folder, relay.stage)
