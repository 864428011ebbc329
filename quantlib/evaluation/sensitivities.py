"""Which layers hurt: the damage that quantizing each one alone does to the model's output."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ..calibration.batches import Feed, ForwardFunction, MaskFunction, call_without_labels, limited, size_of
from ..interception.modules import close_fast_paths
from ..interception.operations import Call
from ..interception.precision import without_tf32
from ..interception.wrapping import wrap
from ..plan import Plan, Site
from ..runtime.applying import apply, check_plan
from ..runtime.routing import route
from ..runtime.simulate import Simulation
from .outputs import Part, distances, output_mask, parts_of

if TYPE_CHECKING:
    import pandas as pd

_BACKWARD_PASSES = 2
_ROWS_PER_GATE, _MOST_GATES = 16, 64  # for each sample


class _Probe(Simulation):
    """A site that runs in float, until it is switched on or given gates.

    With gates, which are all 0, its output is the float one plus gates * its error. A gate's gradient is then the
    output's gradient times the error, summed over that gate's share of the batch.
    """

    def __init__(self, site: Site) -> None:
        super().__init__(replace(site, owns_weight=False), None)
        self.is_on = False
        self.gates: Tensor | None = None

    def run_call(self, call: Call) -> Tensor:
        exact = partial(call.run, call.input, call.weight)
        return self._output(exact, partial(super().run_call, call), is_image=call.kind.startswith("conv"))

    def _round_activation(self, module: nn.Module, x: Tensor) -> Tensor:
        rounded = partial(super()._round_activation, module)
        return self._output(lambda: x, lambda: rounded(x.clone()), is_image=x.ndim > 3)

    def _output(self, exact: Callable[[], Tensor], quantized: Callable[[], Tensor], is_image: bool) -> Tensor:
        if self.is_on:
            return quantized()
        output = exact()
        if self.gates is None or not output.numel():
            return output
        with torch.no_grad():
            error = (quantized() - output).nan_to_num_(0)
        leading = output.shape[:1] if is_image else output.shape[:-1]
        shares = torch.arange(leading.numel(), device=output.device) * len(self.gates) // leading.numel()
        gates = self.gates.to(output)[shares].view(*leading, *[1] * (output.ndim - len(leading)))
        return torch.addcmul(output, gates, error)


class _Rig:
    """A float copy of a model, with a probe at each of a plan's sites."""

    def __init__(self, model: nn.Module, plan: Plan, feed: Feed) -> None:
        self.model = apply(model, replace(plan, sites=(), sums={}, channels_last=False)).requires_grad_(False)
        self.feed, self.probes = feed, [_Probe(site) for site in plan.sites]
        route(self.model, [own for own in self.probes if own.site.address.kind != "activation"])
        for probe in (own for own in self.probes if own.site.address.kind == "activation"):
            wrap(self.model.get_submodule(probe.site.callers[0]), probe)
        close_fast_paths(self.model)
        self._random = torch.Generator().manual_seed(0)

    def _run(self, batch: Any) -> list[Part]:
        return parts_of(self.feed.run(self.model, batch), size_of(batch), output_mask(self.feed, batch))

    @torch.enable_grad()
    def estimate(self, batch: Any) -> np.ndarray:
        """Each probe's damage to second order, summed over the batch, or NaN where no gradient reaches it."""
        gates = [torch.zeros(size_of(batch) * _MOST_GATES, requires_grad=True) for _ in self.probes]
        for probe, own in zip(self.probes, gates, strict=True):
            probe.gates = own
        try:
            parts = self._run(batch)
        finally:
            for probe in self.probes:
                probe.gates = None
        draws = []
        for _ in range(_BACKWARD_PASSES):
            projection: Any = sum((part.rows.nan_to_num(neginf=0) * self._direction(part)).sum() for part in parts)
            gradients = torch.autograd.grad(projection, gates, retain_graph=True, allow_unused=True)
            draws.append([_sum_of_squares(gradient, parts[0], size_of(batch)) for gradient in gradients])
        return np.mean(draws, 0)

    @torch.no_grad()
    def _direction(self, part: Part) -> Tensor:
        """A random one whose covariance is the damage's curvature: half the Fisher matrix for logits."""
        seed = int(torch.randint(2**62, (), generator=self._random))
        signs = torch.empty_like(part.rows, dtype=torch.float32)
        signs.bernoulli_(0.5, generator=torch.Generator(signs.device).manual_seed(seed)).mul_(2).sub_(1)
        if not part.are_logits:
            return signs
        shares = part.rows.float().softmax(1)
        signs *= (shares / 2).sqrt()
        return signs - shares * signs.sum(1, keepdim=True)

    @torch.no_grad()
    def reference(self, batch: Any) -> list[Part]:
        return self._run(batch)

    @torch.no_grad()
    def measure(self, number: int, batch: Any, reference: list[Part]) -> float:
        """The damage of one probe, summed over the batch."""
        self.probes[number].is_on = True
        try:
            outcomes = distances(self._run(batch), reference, size_of(batch))
        finally:
            self.probes[number].is_on = False
        total = sum(outcome["kl" if reference[0].are_logits else "error_energy"] for outcome in outcomes)
        return math.inf if math.isnan(total) else total


def _sum_of_squares(gradient: Tensor | None, part: Part, samples: int) -> float:
    """Errors in one sample add up before they are squared. Those of far-apart tokens hardly meet, and need not."""
    if gradient is None:
        return math.nan
    runs = min(max(len(part.rows) // samples // _ROWS_PER_GATE, 1), _MOST_GATES)
    runs = 2 ** (runs.bit_length() - 1)
    return float(gradient.view(samples * runs, -1).sum(1).double().square().sum())


def _size(reference: list[Part]) -> float:
    """What a sum of damage is divided by: the positions for KL, and the output's energy for a squared error."""
    if reference[0].are_logits:
        return sum(len(part.rows) for part in reference)
    return sum(float(part.rows.float().nan_to_num(neginf=0).square().sum()) for part in reference)


@torch.inference_mode(False)
@without_tf32()
def sensitivity(
    model: nn.Module,
    plan: Plan,
    batches: Iterable[Any],
    *,
    forward: ForwardFunction | None = None,
    mask: str | MaskFunction | None = "attention_mask",
    samples: int | None = None,
    measured: int = 5,
) -> "pd.DataFrame":
    """Each layer's `damage` when it alone is quantized as `plan` says, worst first. `model` is the float model.

    Damage is the KL divergence from the float model's logits, or any other output's relative squared error. One
    forward and two backward passes estimate it for all layers. The `measured` worst, and any that no gradient
    reaches, are then measured, which `is_measured` says.
    """
    import pandas as pd

    check_plan(plan)
    feed = Feed(forward or call_without_labels, mask, samples)
    if not (batches := list(limited(batches, samples))):
        raise ValueError("There is no data to measure on: the batches are empty.")
    rig, damage = _Rig(model, plan, feed), np.full(len(plan.sites), math.nan)
    with suppress(RuntimeError):  # the model cannot be differentiated, so each layer is measured
        estimates = pd.DataFrame([rig.estimate(batch) for batch in batches])
        damage = estimates.sum(min_count=1).to_numpy(copy=True)
    is_measured = ~np.isfinite(damage)
    is_measured[np.argsort(-np.where(is_measured, -1, damage))[:measured]] = True
    damage[is_measured], size = 0, 0.0
    for batch in batches:
        size += _size(reference := rig.reference(batch))
        for number in np.flatnonzero(is_measured).tolist():
            damage[number] += rig.measure(number, batch, reference)
    columns = {"layer": [site.layer for site in plan.sites], "damage": damage / (size or 1), "is_measured": is_measured}
    return pd.DataFrame(columns).sort_values("damage", ascending=False, kind="stable", ignore_index=True)
