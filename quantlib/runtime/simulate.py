"""The `simulate` back end: fake quantization, with the products in floating point. It runs any site."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..codecs import generator_for
from ..interception.dispatch import base_of
from ..interception.operations import Call, is_dense
from ..interception.precision import without_tf32
from ..plan import QuantizedWeight, Site
from ..plan.matrices import along, from_matrix, to_matrix
from ..plan.quantization import scale_from
from ..plan.sites import SOFTMAX_MASK


class Simulation:
    """A site at run time. It is no module, so it adds nothing to the state dict and no cast can touch its scales.

    Another back end is a subclass, which says what it `supports` and overrides `run_layer`.
    """

    def __init__(self, site: Site, weight: QuantizedWeight | None) -> None:
        """`weight` is given where the site owns it. The model's parameter then holds its values."""
        self.site, self.weight = site, weight
        self.draws = 0  # so far, by stochastic rounding. With the site's seed, it decides the next one

    @classmethod
    def supports(cls, site: Site, layer: nn.Module | None) -> bool:
        """`layer` is the module that is the site and nothing more, if there is one."""
        return True

    def _on(self, x: Tensor) -> Site:
        if self.site.smoothing is None and self.site.bias_shift is None:
            return self.site
        vector = self.site.bias_shift if self.site.smoothing is None else self.site.smoothing
        if vector is not None and vector.device != x.device:
            with torch.inference_mode(False):
                self.site = self.site.to(x.device)
        return self.site

    def _next_seed(self) -> int | None:
        if self.site.seed is None:
            return None
        self.draws += 1
        return self.site.seed + self.draws * 0x9E3779B1

    def round_input(self, x: Tensor, axis: int) -> Tensor:
        if not is_dense(x):
            raise ValueError(f"Layer {self.site.layer!r} was calibrated on dense inputs: pass x.to_dense().")
        return self._on(x).round_input(x, axis, self._next_seed())

    def finished(self, output: Tensor, axis: int) -> Tensor:
        """With the bias corrected, and rounded if the plan says so."""
        shift = self._on(output).bias_shift
        output = output if shift is None else output + along(shift.to(output.dtype), axis)
        return output if self.site.output is None else self.round_output(output)

    def round_output(self, output: Tensor) -> Tensor:
        assert self.site.output is not None
        return self.site.output.round(output)

    def __call__(self, module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As a wrapper of the module that is the site."""
        x, *rest = args or [kwargs.pop("input" if "input" in kwargs else "x")]
        if self.site.address.kind == "activation":
            return forward(self._round_activation(module, x), *rest, **kwargs)
        with _exactly(x):
            return self.run_layer(module, forward, x, *rest, **kwargs)

    def _round_activation(self, module: nn.Module, x: Tensor) -> Tensor:
        rounded = self.round_input(x, -1)
        if isinstance(module, nn.Softmax):
            return rounded.where(x > SOFTMAX_MASK, x)
        return x.copy_(rounded) if getattr(module, "inplace", False) else rounded

    def run_layer(self, layer: Any, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        axis = 1 - layer.weight.ndim
        return self.finished(forward(self.round_input(x, axis), *args, **kwargs), axis)

    def run_call(self, call: Call) -> Tensor:
        """For a site that the model calls as a function."""
        weight = call.weight if self.site.owns_weight else self._round_weight(call)
        with _exactly(call.input):
            output = call.run(self.round_input(call.input, call.channel_axis), weight)
        return self.finished(output, call.channel_axis)

    def _round_weight(self, call: Call) -> Tensor:
        site, weight = self._on(call.input), call.weight
        if site.weight is None:
            return weight
        if call.kind == "product":
            return site.weight.round(weight, -2, generator_for(self._next_seed(), weight.device))
        is_computed = not isinstance(base_of(weight), nn.Parameter)
        if site.address.kind == "unseen" and is_computed and site.weight.scale is not None:
            # Its range may be far from that of the parameter, which is all that the plan knew.
            scale = float(scale_from(weight.detach().abs().max(), site.weight.format))
            site = replace(site, weight=replace(site.weight, scale=scale))
        matrix = site.effective_matrix(to_matrix(weight, call.kind, call.groups))
        return from_matrix(matrix, call.kind, weight.shape).to(weight.dtype)


def _exactly(x: Tensor) -> AbstractContextManager[None]:
    return without_tf32() if x.is_cuda and not torch.compiler.is_dynamo_compiling() else nullcontext()
