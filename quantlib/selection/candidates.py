"""The quantizations that a recipe offers to one side of a site."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..formats import FORMAT_NAMES, Format, get_format, integer, with_every_code
from ..plan import Quantization
from ..plan.quantization import in_bfloat16, scale_from, shifted
from ..plan.weights import fitted
from ..recipes import Recipe
from .scale_rules import SCALE_RULES, Operand


def takes_zero_point(format: Format) -> bool:
    return format.is_integer and format.min_step == 1 and format.has_plain_codes and not format.block


def _unsigned(format: Format) -> Format:
    """With a zero point, an integer format uses every code, counted from 0."""
    name = f"uint{format.bits}"
    return get_format(name) if name in FORMAT_NAMES else integer(name, format.bits, signed=False)


def _usable(formats: Sequence[Format], operand: Operand, has_zero_point: bool) -> list[tuple[Format, bool]]:
    """Each format, and whether it is asymmetric.

    An unsigned format would erase negative values, so there it drops out, or gives way to its signed form.
    """
    found = []
    for format in formats:
        if has_zero_point and takes_zero_point(format):
            found.append((_unsigned(format), True))
        elif format.min < 0 or not operand.is_signed:
            found.append((format, False))
    if not found and not takes_zero_point(formats[0]):
        raise ValueError(f"{formats[0].name} has no negative values, which a layer needs. Add a signed candidate.")
    return list(dict.fromkeys(found)) or [(integer(f"int{formats[0].bits}", formats[0].bits), False)]


def _in_blocks(format: Format, operand: Operand, is_dynamic: bool = False) -> Quantization:
    peak = (operand.unit * operand.peak).max()
    has_tensor_scale = format.block_scale_format and peak and not is_dynamic
    return Quantization.in_blocks(format, float(scale_from(peak, format)) if has_tensor_scale else None)


def _static(format: Format, operand: Operand, rule: str, recipe: Recipe) -> Iterator[Quantization]:
    for top in torch.tensor(SCALE_RULES[rule](operand, format, recipe)):
        scale = scale_from(top if rule == "one" else top * operand.unit, format)
        how = Quantization(format=format)
        if recipe.target == "vllm":  # its checkpoints hold scales in 16 bits
            how, scale = replace(how, scale_format="bfloat16"), in_bfloat16(scale)
        yield replace(how, granularity="channel", scale=scale) if scale.ndim else replace(how, scale=float(scale))


def _with_zero_point(format: Format, operand: Operand, recipe: Recipe) -> Iterator[Quantization]:
    """The observed range sets the zero point. The scale rule then sees a format whose values are moved by it."""
    low, high = operand.distribution.extremes
    zero_point = round(format.max * -low / (high - low)) if high > low else 0
    grid = shifted(format, zero_point)
    grid = replace(grid, preferred_peak=-grid.min if -low > high else grid.max)
    for how in _static(grid, operand, recipe.input_scale, recipe):
        yield replace(how, format=format, is_asymmetric=True, zero_point=zero_point)


def input_candidates(operand: Operand, recipe: Recipe, per_token: bool = False) -> list[Quantization]:
    found: list[Quantization] = []
    for format, is_asymmetric in (
        _usable(recipe.candidates, operand, recipe.input_zero_point) if recipe.candidates else ()
    ):
        if format.block:
            found.append(_in_blocks(format, operand, per_token))
        elif per_token:
            found.append(Quantization(format=format, granularity="token", is_asymmetric=is_asymmetric))
        elif is_asymmetric:
            found += _with_zero_point(format, operand, recipe)
        else:
            found += _static(format, operand, recipe.input_scale, recipe)
    return found


def cache_candidates(operand: Operand, recipe: Recipe) -> list[Quantization]:
    """For keys and values. Their scales are static, so that no later token changes an earlier one's."""
    formats = [format for format in recipe.candidates if not format.block and format.min < 0]
    if recipe.target == "vllm" or not formats:
        formats = [get_format("e4m3fn")]
    return [how for format in formats for how in _static(format, operand, recipe.input_scale, recipe)]


def weight_candidates(weight: Tensor | Operand, recipe: Recipe) -> list[Quantization]:
    operand = weight if isinstance(weight, Operand) else Operand(weight, recipe.per_channel)
    found: list[Quantization] = []
    for format, is_asymmetric in _usable(recipe.weight_formats, operand, recipe.weight_zero_point):
        how = Quantization(format=format.element, is_asymmetric=is_asymmetric)
        if format.block:
            found.append(_in_blocks(format, operand))
        elif recipe.group_size:
            how = replace(how, format=with_every_code(format), scale_format="bfloat16")
            found.append(replace(how, granularity="group", group_size=recipe.group_size))
        elif is_asymmetric:
            assert isinstance(operand.source, Tensor)
            found.append(fitted(operand.source, replace(how, granularity="channel") if operand.per_channel else how))
        else:
            found += _static(format, operand, recipe.weight_scale, recipe)
    return found
