"""One float pass over some data, which serves every recipe."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ..interception.copying import independent_copy
from ..interception.folding import folded_parameters
from ..interception.modules import eager, fingerprint, model_type_of
from ..plan import Site
from ..recipes import checked_scope
from .batches import Feed, ForwardFunction, MaskFunction, call_model, limited
from .sites import language_heads, layer_name, sites_by_type
from .statistics import SiteStatistics
from .watching import CHANGING_WEIGHT, Watcher, Watching

NEVER_REACHED = "calibration never reached it"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Calibration:
    sites: Mapping[str, SiteStatistics]
    skipped: Mapping[str, str] = field(default_factory=dict)  # layer: why it cannot be quantized
    heads: tuple[str, ...] = ()  # a language model's output layers
    fingerprint: str
    model_type: str = ""
    scope: tuple[str, ...] = ()
    folds: dict[str, str] = field(default_factory=dict)
    channels_last: bool = False
    samples: int = 0
    total_macs: float = 0.0
    watcher: Watcher | None = None  # the exhaustive search runs its model again
    model: nn.Module | None = None  # the caller's own, which a budget runs again
    analyses: dict[str, Any] = field(default_factory=dict)  # for budgets, by the rest of the recipe

    def __post_init__(self) -> None:
        for layer, seen in self.sites.items():
            if seen.weight is not None and not all(map(math.isfinite, (seen.weight.min(), seen.weight.max()))):
                raise ValueError(f"The weight of layer {layer!r} holds NaN or Inf.")

    def __repr__(self) -> str:
        return f"Calibration({len(self.sites)} sites, {len(self.folds)} folds, {self.samples} samples)"


@torch.inference_mode(False)
@torch.no_grad()
def calibrate(
    model: nn.Module,
    batches: Iterable[Any] | None,
    *,
    forward: ForwardFunction | None = None,
    mask: str | MaskFunction | None = "attention_mask",
    samples: int | None = None,
    rows: int = 1024,
    seed: int = 0,
    scope: str | Iterable[str] = (),
    fold: bool = True,
    hessians: bool = False,
) -> Calibration:
    """Run a copy of `model` in evaluation mode, and record what reaches each site.

    A batch is a tensor, a tuple of arguments or a mapping of keywords; `forward(model, batch)` covers anything else.
    `mask` is a key or a function of the batch, whose (batch, positions) result is 0 at padding. `samples` stops the
    pass at exactly that many. Each layer keeps up to `rows` input rows for the searches. With `hessians`, GPTQ
    below 8 bits gets the products of all of a linear layer's rows. With `batches=None`, sites are found from the
    modules alone and nothing is folded.
    """
    feed = Feed(forward or call_model, mask, samples)
    options = Watching(feed=feed, scope=checked_scope(scope), rows=rows, seed=seed, fold=fold, hessians=hessians)
    identity = fingerprint(model := eager(model))
    if batches is None:
        sites = {seen.site.layer: seen for seen in sites_by_type(model)}
        found = Calibration(sites=sites, heads=_heads(model, sites), fingerprint=identity)
    else:
        found = replace(observe(independent_copy(model), batches, options, identity), model=model)
    if not found.sites:
        reasons = "".join(f" {layer!r}: {reason}." for layer, reason in list(found.skipped.items())[:3])
        raise ValueError(f"No convolution or linear layer was found to quantize.{reasons}")
    return found


@torch.inference_mode(False)
@torch.no_grad()
def observe(
    model: nn.Module, batches: Iterable[Any], options: Watching, identity: str, turns: Iterable[str] = ()
) -> Calibration:
    """It takes `model` over."""
    watcher = Watcher(model, options, turns)
    for batch in limited(batches, options.feed.samples):
        watcher.run(batch)
    if not watcher.samples:
        raise ValueError("There is no calibration data: the batches are empty.")
    folds = watcher.folding.folds() if options.fold else {}
    sites, skipped = _summarise(watcher, folds)
    return Calibration(
        sites=sites,
        skipped=skipped | dict.fromkeys(_unreached(watcher), NEVER_REACHED),
        heads=_heads(model, sites),
        fingerprint=identity,
        model_type=model_type_of(model),
        scope=options.scope,
        folds=folds,
        channels_last=watcher.allows_channels_last,
        samples=watcher.samples,
        total_macs=sum(site.macs for site in watcher.sites.values()) / watcher.samples,
        watcher=watcher,
    )


def _heads(model: nn.Module, sites: Mapping[str, SiteStatistics]) -> tuple[str, ...]:
    return language_heads(model, [seen.site for seen in sites.values()])


def _summarise(watcher: Watcher, folds: Mapping[str, str]) -> tuple[dict[str, SiteStatistics], dict[str, str]]:
    sites, skipped = {}, {}
    sole_users = watcher.parameters.sole_users(watcher.sites)
    rewritten, changing = watcher.parameters.written_before_use(), watcher.parameters.written_after_use()
    for address, observer in watcher.sites.items():
        obstacle = CHANGING_WEIGHT if address.parameter in changing else observer.obstacle
        if obstacle or not observer.factors:
            skipped[observer.layer] = obstacle or "calibration gave it nothing but padding"
            continue
        weight, bias = observer.weight, observer.bias
        if address.parameter and (module := address.parameter.rpartition(".")[0]) in folds:
            weight, bias = folded_parameters(watcher.modules[module], watcher.modules[folds[module]])
        site = Site(
            layer=observer.layer,
            address=address,
            callers=tuple(observer.callers),
            owns_weight=address in sole_users,
            macs=observer.macs / watcher.samples,
            reduction=observer.reduction,
            groups=observer.groups,
            is_depthwise=address.kind == "conv"
            and weight is not None
            and weight.shape[:2] == (observer.groups, 1) != (1, 1),
            outputs=0 if weight is None else weight.numel() // observer.reduction,
        )
        input, *others = (factor.distribution() for factor in observer.factors)
        sites[site.layer] = SiteStatistics(
            site=site,
            weight=weight,
            bias=bias,
            input=input,
            other=others[0] if others else None,
            rows=observer.sampler.rows() if observer.sampler else None,
            moments=observer.moments,
            is_constant=address.parameter is not None and address.parameter not in rewritten,
        )
    return sites, skipped


def _unreached(watcher: Watcher) -> Iterator[str]:
    reached = {name for site in watcher.sites.values() for name in site.callers}
    reached |= {address.parameter.rpartition(".")[0] for address in watcher.sites if address.parameter}
    for site in (seen.site for seen in sites_by_type(watcher.model)):
        if site.address.kind != "unseen" and site.callers[0] not in reached:
            yield site.layer
    for stack in dict.fromkeys(replace(address, rows=None) for address in watcher.sites if address.is_stacked):
        for entry in range(len(watcher.model.get_parameter(stack.parameter or ""))):
            if (address := replace(stack, rows=(entry, entry + 1))) not in watcher.sites:
                yield layer_name(address, watcher.modules)
