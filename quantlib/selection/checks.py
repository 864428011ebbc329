"""Refuse a recipe that cannot be honoured, before any long work."""

from collections.abc import Callable

from ..errors import unknown
from ..formats import get_format
from ..recipes import Recipe
from ..targets import has_integer_kernels, restricted
from .candidates import takes_zero_point
from .scale_rules import SCALE_RULES
from .selectors import SELECTORS

PIXEL_FORMATS = tuple(map(get_format, ("uint8", "int8")))


def _has_plain_inputs(recipe: Recipe) -> bool:
    return any(not format.block for format in recipe.candidates)


def _has_plain_weights(recipe: Recipe) -> bool:
    return any(not format.block for format in recipe.weight_formats)


def _has_static_weight_scales(recipe: Recipe) -> bool:
    return _has_plain_weights(recipe) and not recipe.group_size


def _has_weights_for_a_rule(recipe: Recipe) -> bool:
    symmetric = (f for f in recipe.weight_formats if not (recipe.weight_zero_point and takes_zero_point(f)))
    return not recipe.group_size and any(not format.block for format in symmetric)


def _has_groups(recipe: Recipe) -> bool:
    return bool(recipe.group_size) or any(format.block for format in recipe.weight_formats)


# option: (whether a recipe gives it anything to act on, what it needs)
_NEEDS: dict[str, tuple[Callable[[Recipe], bool], str]] = {
    "input_scale": (_has_plain_inputs, "inputs in a format without blocks, since a block finds its own scale"),
    "weight_scale": (
        lambda recipe: _has_weights_for_a_rule(recipe) or (recipe.weight_scale == "clip" and _has_groups(recipe)),
        "symmetric weights without blocks or groups. Those take only minmax and clip",
    ),
    "percentile": (
        lambda recipe: "percentile" in (recipe.input_scale, recipe.weight_scale),
        "input_scale=percentile or weight_scale=percentile",
    ),
    "per_channel": (_has_static_weight_scales, "weights without blocks or groups, whose scales are already finer"),
    "per_token": (
        lambda recipe: any(not format.block or format.block_scale_format for format in recipe.candidates),
        "inputs in a format with a scale per tensor",
    ),
    "exact_pixels": (lambda recipe: bool({*PIXEL_FORMATS} & {*recipe.candidates}), "uint8 or int8 inputs"),
    "group_size": (_has_plain_weights, "weights in a format without blocks of its own"),
    "input_zero_point": (lambda recipe: any(map(takes_zero_point, recipe.candidates)), "integer inputs"),
    "weight_zero_point": (lambda recipe: any(map(takes_zero_point, recipe.weight_formats)), "integer weights"),
    "scope": (lambda recipe: bool(recipe.candidates) or recipe.scope == ("kv_cache",), "candidates for the inputs"),
}


def _check_budget(recipe: Recipe, variants: list[Recipe]) -> None:
    if recipe.bits is not None and recipe.max_drop is not None:
        raise ValueError("Give bits or max_drop, not both.")
    if any(own.input_bits and not own.has_budget for own in variants):
        raise ValueError("input_bits needs bits or max_drop. Otherwise, set candidates.")
    if not recipe.has_budget:
        return
    if recipe.input_bits == 16 and set(recipe.scope) - {"kv_cache"}:
        raise ValueError("input_bits=16 leaves nothing for that scope to quantize.")
    for option in recipe.changes().keys() & {"weight_scale", "rounding"}:
        raise ValueError(f"bits and max_drop find the weights' scales and codes, so {option} cannot be set.")


def check_recipe(recipe: Recipe) -> None:
    """A built-in recipe uses its own options where they apply. One that the user has set must apply somewhere."""
    variants = recipe.variants()
    _check_budget(recipe, variants)
    runnable = [restricted(variant, recipe.target) for variant in variants]
    if any(own.reduce_range is not None for own in variants) and not (
        recipe.target == "onnx" and any(map(has_integer_kernels, runnable))
    ):
        raise ValueError(f"reduce_range would change nothing in {recipe.name}: it needs INT8 and target=onnx.")
    for variant in variants:
        if variant.selector not in (selectors := ("output_mse", *SELECTORS)):
            raise unknown("selector", variant.selector, selectors)
        for option in ("input_scale", "weight_scale"):
            if getattr(variant, option) not in SCALE_RULES:
                raise unknown(option, getattr(variant, option), SCALE_RULES)
        for option, value in variant.changes().items():
            if option in _NEEDS and value != getattr(Recipe, option):
                can_act, need = _NEEDS[option]
                if not any(can_act(own) for own in variants if getattr(own, option) == value):
                    raise ValueError(f"{option}={value} would change nothing in {recipe.name}: it needs {need}.")
