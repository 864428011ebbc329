"""From a calibration and a recipe to a plan."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..calibration import Calibration
from ..calibration.batches import limited
from ..calibration.sampling import Patches, Rows
from ..calibration.watching import NEEDS_SCOPE
from ..errors import unknown
from ..interception.precision import without_tf32
from ..plan import Address, Plan
from ..recipes import Recipe, matches
from ..targets import restricted
from . import fusing, serving
from .options import SiteOptions
from .output_errors import losses
from .serving import Layers

FLOAT_HEAD = "this recipe leaves a language model's head in float; quantize_head=true includes it"
_SCOPES_OF = {"product": ("attention", "kv_cache"), "activation": ("extra",)}
_STREAMED_ELEMENTS = 1 << 23


def streamed_losses(calibration: Calibration, sites: list[SiteOptions], batches: Iterable[Any]) -> dict[str, Tensor]:
    """Each pair's loss on every input row of the batches."""
    if (watcher := calibration.watcher) is None:
        raise ValueError("The exhaustive search needs a calibration on batches.")
    by_address = {options.site.address: options for options in sites}
    totals = {options.site.layer: torch.zeros(len(options.pairs), dtype=torch.float64) for options in sites}
    counts = dict.fromkeys(totals, 0)

    def score(address: Address, patches: Patches) -> None:
        if (options := by_address.get(address)) is None:
            return
        layer, matrix = options.site.layer, options.matrix()
        height = max(_STREAMED_ELEMENTS // matrix[:, 0].numel(), 256)
        for chosen in np.split(np.arange(patches.total), range(height, patches.total, height)):
            everything = torch.ones(len(chosen), device=patches.pixels.device)
            rows = options.rows(Rows(patches.take(chosen), everything / len(chosen), everything > 0))
            totals[layer] += len(chosen) * losses(rows, matrix, options.seen.bias, options.pairs, options.recipe.loss)
            counts[layer] += len(chosen)

    for batch in limited(batches, watcher.feed.samples):
        watcher.replay(batch, score)
    if missed := [layer for layer, count in counts.items() if not count]:
        raise ValueError(
            f"The batches never reached layer {missed[0]!r}. An iterator that calibration used up is empty."
        )
    return {layer: total / counts[layer] for layer, total in totals.items()}


def _search_exhaustively(calibration: Calibration, sites: list[SiteOptions], batches: Iterable[Any] | None) -> None:
    if not (undecided := [options for options in sites if len(options.pairs) > 1]):
        return
    if batches is None:
        raise ValueError("The exhaustive search reads the data again: pass batches= to select.")
    errors = streamed_losses(calibration, undecided, batches)
    for options in undecided:
        options.settle(dict(zip(options.pairs, errors[options.site.layer].tolist(), strict=True)))


def check_patterns(patterns: Iterable[str], layers: list[str]) -> None:
    for pattern in patterns:
        if not any(matches(layer, pattern) for layer in layers):
            raise ValueError(f"No layer matches the pattern. {unknown('layer', pattern, layers)}")


def check_coverage(recipe: Recipe, plan: Plan) -> None:
    if not recipe.is_float and not plan.sites:
        cause = f": {FLOAT_HEAD}" if FLOAT_HEAD in plan.skipped.values() else " after include, exclude and overrides"
        raise ValueError(f"No layer is left to quantize{cause}.")
    if "kv_cache" in recipe.scope and not any(site.address.kind == "product" for site in plan.sites):
        raise ValueError("scope=kv_cache found no attention to quantize.")


def assign(calibration: Calibration, recipe: Recipe) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Each quantized layer's recipe, and each other layer's reason."""
    watched = {*calibration.scope, *(_SCOPES_OF["product"] if {*calibration.scope} & {*_SCOPES_OF["product"]} else ())}
    if missing := set(recipe.scope) - watched:
        raise ValueError(f"This recipe needs a calibration on batches, made with scope={missing.pop()!r}.")
    recipes, skipped = {}, dict(calibration.skipped)
    for layer, seen in calibration.sites.items():
        scopes, own = _SCOPES_OF.get(seen.site.address.kind, ()), recipe.for_layer(layer)
        asked = set(scopes) & set(recipe.scope)
        if scopes and not asked:
            skipped |= {layer: NEEDS_SCOPE} if "attention" in scopes else {}
        elif own is None or (scopes and not own.candidates and "kv_cache" not in asked):
            skipped[layer] = "the recipe leaves it in float"
        elif layer in calibration.heads and not recipe.quantizes_head(layer):
            skipped[layer] = FLOAT_HEAD
        else:
            recipes[layer] = replace(own, scope=recipe.scope) if scopes else own
    return recipes, skipped


def units_of(calibration: Calibration, recipes: dict[str, Recipe], target: str | None) -> list[tuple[Layers, Recipe]]:
    """The layers to choose for at a time, with what is left of their recipe under the target."""
    if target == "vllm":
        return list(serving.units(calibration, recipes))
    units = [((calibration.sites[layer],), own) for layer, own in recipes.items()]
    return [(one, fusing.for_site(restricted(own, target), one[0].site) if target else own) for one, own in units]


def select_part(calibration: Calibration, recipe: Recipe, batches: Iterable[Any] | None) -> Plan:
    """`select` without its checks, for a calibration that may cover only some of the model."""
    return plan_from(calibration, recipe, *assign(calibration, recipe), batches)


@torch.inference_mode(False)
@torch.no_grad()
@without_tf32()
def plan_from(
    calibration: Calibration,
    recipe: Recipe,
    recipes: dict[str, Recipe],
    skipped: dict[str, str],
    batches: Iterable[Any] | None,
) -> Plan:
    """`recipes` are each layer's, and `recipe` the whole model's."""
    units, ties = units_of(calibration, recipes, recipe.target), None
    if recipe.target == "onnx":
        ties = fusing.ties_of(calibration, {layers[0].site.layer: own for layers, own in units}, batches)
    undecided: Iterable[SiteOptions] = (SiteOptions(serving.joined(layers), own, ties) for layers, own in units)
    if recipe.search == "exhaustive":
        undecided = list(undecided)
        _search_exhaustively(calibration, undecided, batches)
    decided = zip((own.decide() for own in undecided), units, strict=True)
    sites = tuple(site for whole, (layers, _) in decided for site in serving.parted(whole, layers))
    return Plan(
        recipe=recipe.describe(),
        fingerprint=calibration.fingerprint,
        sites=sites,
        sums=ties.sums if ties else {},
        skipped=skipped,
        folds=calibration.folds if sites else {},
        channels_last=calibration.channels_last and bool(sites),
        samples=calibration.samples,
        total_macs=calibration.total_macs,
    )
