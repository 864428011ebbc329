"""From a calibration and a recipe to a plan."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..calibration import Calibration
from ..calibration.batches import limited
from ..calibration.sampling import Patches, Rows
from ..calibration.watching import NEEDS_SCOPE
from ..errors import unknown
from ..formats import Format
from ..interception.precision import without_tf32
from ..plan import Address, Plan
from ..recipes import Recipe, get_recipe, matches
from ..targets import restricted
from . import fusing
from .checks import check_recipe
from .options import SiteOptions
from .output_errors import losses

FLOAT_HEAD = "this recipe leaves a language model's head in float; quantize_head=true includes it"
_SCOPE_OF = {"product": "attention", "activation": "extra"}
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


def _assign(calibration: Calibration, recipe: Recipe) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Each quantized layer's recipe, and each other layer's reason."""
    if missing := set(recipe.scope) - set(calibration.scope):
        raise ValueError(f"This recipe needs a calibration on batches, made with scope={missing.pop()!r}.")
    layers = [*calibration.sites, *calibration.skipped]
    for pattern in (*recipe.include, *recipe.exclude, *recipe.overrides):
        if not any(matches(layer, pattern) for layer in layers):
            raise ValueError(f"No layer matches the pattern. {unknown('layer', pattern, layers)}")
    recipes, skipped = {}, dict(calibration.skipped)
    for layer, seen in calibration.sites.items():
        scope, own = _SCOPE_OF.get(seen.site.address.kind), recipe.for_layer(layer)
        if scope and scope not in recipe.scope:
            skipped |= {layer: NEEDS_SCOPE} if scope == "attention" else {}
        elif own is None or (scope and not own.candidates):
            skipped[layer] = "the recipe leaves it in float"
        elif layer in calibration.heads and not recipe.quantizes_head(layer):
            skipped[layer] = FLOAT_HEAD
        else:
            recipes[layer] = fusing.for_site(restricted(own, recipe.target), seen.site) if recipe.target else own
    if not recipe.is_float and not recipes:
        has_head = FLOAT_HEAD in skipped.values()
        cause = f": {FLOAT_HEAD}" if has_head else " after include, exclude and overrides"
        raise ValueError(f"No layer is left to quantize{cause}.")
    return recipes, skipped


@torch.inference_mode(False)
@torch.no_grad()
@without_tf32()
def select(
    calibration: Calibration, recipe: str | Format | Recipe, *, batches: Iterable[Any] | None = None, **options: Any
) -> Plan:
    """Choose each site's formats and scales. `options` change the recipe's.

    `search="exhaustive"` needs the `batches` again, and so does `target="onnx"` for a model with convolutions.
    """
    check_recipe(recipe := get_recipe(recipe, **options))
    if not isinstance(calibration, Calibration):
        raise ValueError(f"Expected the result of calibrate(), not {type(calibration).__name__}.")
    recipes, skipped = _assign(calibration, recipe)
    ties = fusing.ties_of(calibration, recipes, batches) if recipe.target == "onnx" else None
    undecided: Iterable[SiteOptions] = (
        SiteOptions(calibration.sites[layer], own, ties) for layer, own in recipes.items()
    )
    if recipe.search == "exhaustive":
        undecided = list(undecided)
        _search_exhaustively(calibration, undecided, batches)
    sites = tuple(own.decide() for own in undecided)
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
