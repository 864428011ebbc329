"""What each runtime runs. A target takes away the options of a recipe that its runtime lacks."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from . import vllm
from .formats import Format, get_format, with_every_code
from .recipes import Recipe

INT8, UINT8 = get_format("int8"), get_format("uint8")
# Without VNNI, an x86 processor adds two products of bytes in 16 bits. These weights cannot overflow that.
INT8_REDUCED = replace(
    INT8,
    name="int8_reduced",
    code_values=tuple(None if value is None or abs(value) > 64 else value for value in INT8.code_values),
)
# QuantizeLinear reaches -128.
INT8_FULL = replace(with_every_code(INT8), name="int8_full")
# Each has the codes of the ONNX type that it names, and is clipped first where its range is narrower.
ONNX_TYPES = {
    **dict.fromkeys((INT8, INT8_REDUCED, INT8_FULL), "int8"),
    UINT8: "uint8",
    **dict.fromkeys(map(get_format, ("e4m3fn", "e4m3", "e4m3_ieee")), "float8_e4m3fn"),
    **dict.fromkeys(map(get_format, ("e5m2", "e5m2_ieee")), "float8_e5m2"),
}
_VLLM_FLOATS = tuple(map(get_format, ("e4m3fn", "mxfp8", "mxfp4", "nvfp4")))
_VLLM_INTEGERS = tuple(get_format(f"int{bits}") for bits in range(2, 9))


def _among(formats: tuple[Format, ...], known: Iterable[Format], recipe: Recipe, target: str) -> tuple[Format, ...]:
    known = list(known)
    if formats and not any(format in known for format in formats):
        names = ", ".join(format.name for format in formats)
        raise ValueError(f"target={target} runs none of the formats of {recipe.name} ({names}). Try auto or int8.")
    return tuple(format for format in formats if format in known)


def _refuse(recipe: Recipe, target: str, *options: str) -> None:
    for option in options:
        if (value := getattr(recipe, option)) != getattr(Recipe, option):
            raise ValueError(f"target={target} cannot run {option}={value}, which {recipe.name} has. Try auto or int8.")


def _without(recipe: Recipe, target: str, *options: str) -> Recipe:
    """A built-in recipe gives these up. A user who has asked for one is refused."""
    _refuse(recipe, target, *(option for option in options if option in recipe.changes()))
    return replace(recipe, **{option: getattr(Recipe, option) for option in options})


def _in_onnx(recipe: Recipe, target: str, known: Iterable[Format]) -> Recipe:
    _refuse(recipe, target, "per_token", "group_size", "rounding")
    if "extra" in recipe.scope:
        raise ValueError(f"target={target} cannot run scope=extra.")
    inputs, weights = (_among(side, known, recipe, target) for side in (recipe.candidates, recipe.weight_formats))
    if all(any(format.is_integer for format in side) for side in (inputs, weights)):
        inputs, weights = (UINT8,), (INT8,)
    return replace(_without(recipe, target, "exact_pixels"), candidates=inputs, weight_candidates=weights)


def _onnx_runtime(recipe: Recipe) -> Recipe:
    """Its integer kernels take unsigned inputs with a zero point. It has FP8 too, but multiplies that in float."""
    own = _in_onnx(recipe, "onnx", ONNX_TYPES)
    if not has_integer_kernels(own):
        return own
    reduce_range = recipe.compensation if recipe.reduce_range is None else recipe.reduce_range
    if reduce_range:
        _refuse(recipe, "onnx with reduce_range", "weight_zero_point")
    return replace(own, input_zero_point=True, weight_candidates=(INT8_REDUCED if reduce_range else INT8,))


def _tensorrt(recipe: Recipe) -> Recipe:
    """Its parser takes signed types alone, with zero points of 0."""
    _refuse(recipe, "tensorrt", "input_zero_point", "weight_zero_point")
    own = _in_onnx(recipe, "tensorrt", (INT8, get_format("e4m3fn")))
    return replace(own, candidates=(INT8_FULL,)) if has_integer_kernels(own) else own


def _vllm(recipe: Recipe) -> Recipe:
    """Both sides have the same format, unless the inputs stay in float."""
    _refuse(recipe, "vllm", "rounding", "input_zero_point")
    if set(recipe.scope) - {"kv_cache"} or recipe.quantize_head:
        raise ValueError("target=vllm leaves the head in float, and has no scope but kv_cache.")
    if recipe.group_size not in (0, *vllm.GROUP_SIZES):
        raise ValueError(f"target=vllm takes a group_size of 32, 64 or 128, not {recipe.group_size}.")
    if recipe.candidates:
        _refuse(recipe, "vllm with quantized inputs", "group_size", "weight_zero_point")
        shared = [format for format in recipe.weight_formats if format in recipe.candidates]
        known = [format for format in shared if format in (INT8, *_VLLM_FLOATS)]
    else:
        known = [*_VLLM_INTEGERS, *(own for own in _VLLM_FLOATS if own.block or not recipe.group_size)]
    formats = _among(recipe.weight_formats, known, recipe, "vllm")
    if recipe.per_token and any(format.block for format in formats):
        raise ValueError("target=vllm cannot run per_token in a block format.")
    formats = tuple(replace(own, block_rounds_up=True) if own.name.startswith("mx") else own for own in formats)
    return replace(
        _without(recipe, "vllm", "exact_pixels"),
        target="vllm",
        candidates=formats if recipe.candidates else (),
        weight_candidates=formats,
        per_channel=recipe.per_channel or not recipe.candidates,
    )


_RESTRICTIONS: dict[str, Callable[[Recipe], Recipe]] = {"onnx": _onnx_runtime, "tensorrt": _tensorrt, "vllm": _vllm}


def has_integer_kernels(restricted: Recipe) -> bool:
    return restricted.candidates == (UINT8,) and restricted.weight_formats[0].is_integer


def restricted(recipe: Recipe, target: str | None) -> Recipe:
    """`recipe` is a layer's, and `target` the whole model's."""
    return _RESTRICTIONS[target](recipe) if target and recipe.weight_formats else recipe
