"""One float pass over some data, which serves every recipe."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .batches import Feed, ForwardFunction, MaskFunction, call_model, limited, size_of
from .folding import find_folds
from .modules import eager, fingerprint, light_copy
from .observers import Distribution, Observer
from .operations import STANDARD_KINDS, standard_kind, to_matrix
from .plan import Place
from .recipes import checked_scope
from .sampling import Rows, RowSampler
from .watching import Sighting, Watcher, layer_name


@dataclass(frozen=True, eq=False)
class Observation:
    """What calibration knows of one site. With no data, that is its weight alone."""

    layer: str
    place: Place
    callers: tuple[str, ...]
    owns_weight: bool
    macs: float
    reduction: int
    groups: int
    weight: Tensor | None = field(repr=False)
    bias: Tensor | None = field(default=None, repr=False)
    input: Distribution | None = field(default=None, repr=False)
    other: Distribution | None = field(default=None, repr=False)  # a product's second factor
    rows: Rows | None = field(default=None, repr=False)

    def matrix(self) -> Tensor:
        assert self.weight is not None
        return to_matrix(self.weight, self.place.kind, self.groups).float().contiguous()


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    sites: Mapping[str, Observation]
    skipped: Mapping[str, str]
    fingerprint: str
    model: nn.Module  # shares the caller's parameters; the exhaustive search runs it again
    feed: Feed = field(default_factory=Feed)
    scope: tuple[str, ...] = ()
    folds: dict[str, str] = field(default_factory=dict)
    channels_last: bool = False
    samples: int = 0
    total_macs: float = 0.0

    def __repr__(self) -> str:
        return f"Calibration({len(self.sites)} sites, {len(self.folds)} folds, {self.samples} samples)"


class _Recorder:
    def __init__(self, rows: int, seed: int) -> None:
        self.rows, self.seed, self.batch, self.is_one_sample = rows, seed, 0, False
        self.inputs: dict[Place, Observer] = defaultdict(Observer)
        self.others: dict[Place, Observer] = defaultdict(Observer)
        self.samplers: dict[Place, RowSampler] = {}

    def __call__(self, place: Place, layer: str, sighting: Sighting) -> None:
        for observers, x in ((self.inputs, sighting.pixels), (self.others, sighting.other)):
            if x is not None and not math.isfinite(observers[place].add(x, self.batch, self.is_one_sample)):
                cause = "NaN" if x.isnan().any() else "Inf"
                raise ValueError(f"The input of layer {layer!r} holds {cause} in calibration batch {self.batch}.")
        if sighting.patches and self.rows:
            if place not in self.samplers:
                self.samplers[place] = RowSampler(self.rows, (self.seed, len(self.samplers)))
            is_tokens = place.kind == "linear"
            norms = torch.linalg.vector_norm(sighting.pixels.float(), dim=1).nan_to_num() if is_tokens else None
            self.samplers[place].add(sighting.patches, None if norms is None else norms.double().square())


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
) -> Calibration:
    """Run a copy of `model` in evaluation mode, and record what reaches each site.

    A batch is a tensor, a tuple of arguments or a mapping of keywords; `forward(model, batch)` covers anything else.
    `mask` is a key or a function of the batch, whose (batch, positions) result is 0 at padding. `samples` stops the
    pass at exactly that many. Each layer keeps up to `rows` input rows for the searches. With `batches=None`, sites
    are found from the modules alone and nothing is folded.
    """
    for name, value, least in (("rows", rows, 0), ("seed", seed, 0), ("samples", 1 if samples is None else samples, 1)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if not (mask is None or isinstance(mask, str) or callable(mask)):
        raise ValueError("mask must be a key of the batch, or a function of the batch such as lambda batch: batch[1].")
    model, scope = eager(model), checked_scope(scope)
    identity = fingerprint(model)
    model = light_copy(model)
    if batches is None:
        return _checked(Calibration({site.layer: site for site in _sites_by_type(model)}, {}, identity, model))
    feed = Feed(forward or call_model, mask, samples)
    stream = limited(batches, samples)
    if (first := next(stream, None)) is None:
        raise ValueError("There is no calibration data: the batches are empty.")
    folds = find_folds(model, partial(_run_on_clone, feed, first)) if fold else {}
    has_images = any(isinstance(module, nn.Conv2d) for module in model.modules())
    # A model may read a folded norm's attributes, or view an activation in a way that needs the usual layout.
    attempts = list(dict.fromkeys((f, c) for f in (bool(folds), False) for c in (has_images, False)))
    for is_folded, channels_last in attempts:
        recorder = _Recorder(rows, seed)
        watcher = Watcher(model, folds if is_folded else {}, channels_last, scope, recorder)
        try:
            watcher.run(feed, _cloned(first) if len(attempts) > 1 else first)
            break
        except (RuntimeError, AttributeError, AssertionError):
            if not (is_folded or channels_last):
                raise
    for batch in stream:
        recorder.batch, recorder.is_one_sample = recorder.batch + 1, size_of(batch) == 1
        watcher.run(feed, batch)
    sites, skipped = _summarise(watcher, recorder)
    total_macs = sum(found.macs for found in watcher.found.values()) / watcher.samples
    folds = folds if is_folded else {}
    return _checked(
        Calibration(sites, skipped, identity, model, feed, scope, folds, channels_last, watcher.samples, total_macs)
    )


def _cloned(batch: Any) -> Any:
    """For a batch that is run more than once, by a model that may change its input in place."""
    return torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, batch)


def _run_on_clone(feed: Feed, batch: Any, model: nn.Module) -> Any:
    return feed.forward(model, _cloned(batch))


def _summarise(watcher: Watcher, recorder: _Recorder) -> tuple[dict[str, Observation], dict[str, str]]:
    sites, skipped, sole_users = {}, {}, watcher.sole_users()
    for place, found in watcher.found.items():
        if found.obstacle or place not in recorder.inputs:
            skipped[found.layer] = found.obstacle or "calibration gave it nothing but padding"
            continue
        sites[found.layer] = Observation(
            found.layer, place, tuple(found.callers), place in sole_users, found.macs / watcher.samples,
            found.reduction, found.groups, found.weight, found.bias, recorder.inputs[place].distribution(),
            recorder.others[place].distribution() if place in recorder.others else None,
            recorder.samplers[place].rows() if place in recorder.samplers else None,
        )  # fmt: skip
    reached = {name for found in watcher.found.values() for name in found.callers}
    reached |= {place.parameter.rpartition(".")[0] for place in watcher.found if place.parameter}
    for site in _sites_by_type(watcher.model):
        if site.place.kind != "unseen" and site.callers[0] not in reached:
            skipped[site.layer] = "calibration never reached it"
    for place in dict.fromkeys(replace(place, rows=None) for place in watcher.found if place.is_stacked):
        for entry in range(len(watcher.model.get_parameter(place.parameter or ""))):
            if (other := replace(place, rows=(entry, entry + 1))) not in watcher.found:
                skipped[layer_name(other, watcher.modules)] = "calibration never reached it"
    return sites, skipped


def _sites_by_type(model: nn.Module) -> Iterator[Observation]:
    modules = dict(model.named_modules())
    projections = {id(module.out_proj) for module in modules.values() if isinstance(module, nn.MultiheadAttention)}
    for name, module in modules.items():
        if id(module) in projections or isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm | nn.RNNBase):
            continue
        weights = {
            own: x
            for own, x in module.named_parameters(recurse=False)
            if x.ndim == 2 or (x.ndim > 2 and "weight" in own)
        }
        kind, parts, transposed = standard_kind(module) or "unseen", [None], False
        if isinstance(module, nn.MultiheadAttention):
            kind, weights = "linear", weights | {"out_proj.weight": module.out_proj.weight}
        elif type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # GPT-2's linear layer
            kind, transposed = "linear", True
        elif isinstance(module, tuple(STANDARD_KINDS)):
            weights = {"weight": module.weight}  # type: ignore[attr-defined]
        elif isinstance(module, nn.utils.parametrize.ParametrizationList):
            continue
        for own, parameter in weights.items():
            width = parameter.shape[1]
            is_packed = own == "in_proj_weight" and kind == "linear"
            for rows in [(part * width, (part + 1) * width) for part in range(3)] if is_packed else parts:
                place = Place(kind, f"{name}.{own}".lstrip("."), rows, transposed)
                weight, is_known = place.weight_in(parameter.detach()), kind != "unseen"
                # Any module above an unseen parameter may be the one that uses it.
                above = [".".join(name.split(".")[:depth]) for depth in range(name.count(".") + 1)]
                callers = (name,) if is_known else tuple(dict.fromkeys([name, *above]))
                groups = getattr(module, "groups", 1) if is_known else 1
                reduction = to_matrix(weight, kind, groups).shape[2]
                yield Observation(layer_name(place, modules), place, callers, is_known, 0.0, reduction, groups, weight)


def _checked(calibration: Calibration) -> Calibration:
    if not calibration.sites:
        reasons = "".join(f" {layer!r}: {reason}." for layer, reason in list(calibration.skipped.items())[:3])
        raise ValueError(f"No convolution or linear layer was found to quantize.{reasons}")
    for site in calibration.sites.values():
        if site.weight is not None and not all(map(math.isfinite, (site.weight.min(), site.weight.max()))):
            raise ValueError(f"The weight of layer {site.layer!r} holds NaN or Inf.")
    return calibration
