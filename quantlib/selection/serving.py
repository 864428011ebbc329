"""For target=vllm: choose once for the layers that it makes one matrix of, and only what each layer can have there."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from .. import vllm
from ..calibration import Calibration, SiteStatistics
from ..plan import Site
from ..plan.weights import for_outputs
from ..recipes import Recipe
from ..targets import restricted

Layers = tuple[SiteStatistics, ...]  # that are chosen for as one


def units(calibration: Calibration, recipes: Mapping[str, Recipe]) -> Iterator[tuple[Layers, Recipe]]:
    """`recipes` are each layer's, as the user gave them."""
    for names in vllm.fused_sets(calibration.sites):
        recipe, *others = (recipes.get(name) for name in names)
        if any(other != recipe for other in others):
            raise ValueError(f"vLLM makes one matrix of {', '.join(names)}, so give them one recipe.")
        if recipe is not None:
            layers = tuple(calibration.sites[name] for name in names)
            source = vllm.smoothing_source(names[0], calibration.model_type)
            can_fold = source is not None and (source not in recipes or _has_row_scales(recipes[source]))
            yield layers, _for_layers(recipe, layers, can_fold)


def _has_row_scales(recipe: Recipe) -> bool:
    """Which can take a power of two without changing a code."""
    has_own = recipe.per_channel or recipe.group_size
    return all(not format.block_scale_format if format.block else has_own for format in recipe.weight_formats)


def _for_layers(asked: Recipe, layers: Layers, can_fold: bool) -> Recipe:
    recipe, site, changes = restricted(asked, "vllm"), layers[0].site, asked.changes()
    if site.address.kind == "product":
        return recipe
    if not site.is_plain_linear:
        raise ValueError(f"target=vllm takes only whole nn.Linear layers, which {site.layer!r} is not. Exclude it.")
    has_biases = all(seen.bias is not None for seen in layers)
    if changes.get("bias_correction") and not has_biases:
        raise ValueError(f"target=vllm cannot run bias_correction, since {site.layer!r} has no bias.")
    for size in (changes.get("group_size"), *(format.block for format in recipe.weight_formats)):
        if size and site.reduction % size:
            raise ValueError(f"vLLM needs whole groups, and {size} does not divide {site.layer!r}'s {site.reduction}.")
    fitting = (size for size in vllm.GROUP_SIZES if size <= recipe.group_size and not site.reduction % size)
    return replace(
        recipe,
        group_size=next(fitting, 0),
        per_channel=recipe.per_channel or bool(recipe.group_size),
        smoothing=recipe.smoothing and can_fold,
        bias_correction=recipe.bias_correction and has_biases,
    )


def joined(layers: Layers) -> SiteStatistics:
    """They read the same input, so they are one layer with all their outputs."""
    if len(layers) == 1:
        return layers[0]
    weights, biases = [seen.matrix()[0] for seen in layers], [seen.bias for seen in layers if seen.bias is not None]
    site = replace(layers[0].site, outputs=sum(map(len, weights)))
    bias = torch.cat(biases) if len(biases) == len(layers) else None
    return replace(layers[0], site=site, weight=torch.cat(weights), bias=bias)


def parted(whole: Site, layers: Layers) -> Iterator[Site]:
    """The inverse of `joined`, once it has been decided."""
    if len(layers) == 1:
        yield whole
        return
    assert whole.weight is not None
    start = 0
    for own in (seen.site for seen in layers):
        rows = slice(start, start := start + own.outputs)
        yield replace(
            own,
            input=whole.input,
            weight=for_outputs(whole.weight, 1, rows),
            smoothing=None if whole.smoothing is None else whole.smoothing.clone(),
            codes=None if whole.codes is None else whole.codes.to("cpu")[:, rows].clone(),
            bias_shift=None if whole.bias_shift is None else whole.bias_shift[rows].clone(),
            options=whole.options,
        )
