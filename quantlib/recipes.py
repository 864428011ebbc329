"""Recipes: which formats compete at each site, how their scales are set, and how the winner is picked."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any

from .errors import unknown
from .formats import FORMAT_NAMES, Format, get_format, is_format_file

SCOPES = ("attention", "extra", "kv_cache")
TARGETS = ("onnx", "tensorrt", "vllm")
_KINDS_OF_VALUE: dict[Any, str] = {
    bool: "true or false",
    bool | None: "true or false",
    int: "a whole number",
}


def _option(default: Any, help: str, *, choices: tuple[str, ...] = (), whole_model: bool = False) -> Any:
    """The one declaration of an option, from which the checks, the command line and its help follow."""
    metadata = {"help": help, "choices": choices, "whole_model": whole_model}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


@dataclass(frozen=True)
class Recipe:
    """docs/recipes.md explains each option at length."""

    name: str = _option("custom", "What results call the recipe", whole_model=True)
    candidates: tuple[Format, ...] = _option((), "The formats that compete")
    weight_candidates: tuple[Format, ...] = _option((), "The same for weights; alone, it leaves inputs in float")
    same_family: bool = _option(False, "Both sides INT, or both FP")
    selector: str = _option("output_mse", "What the winner has least of: output_mse, resolution or log_resolution")
    loss: str | Callable[[Any, Any], Any] = _option("mse", "How outputs are compared", choices=("mse", "cosine"))
    search: str = _option("sampled", "On which rows", choices=("sampled", "exhaustive"), whole_model=True)
    input_scale: str = _option("minmax", "The scale rule for inputs, such as minmax, percentile or clip")
    weight_scale: str = _option("minmax", "The scale rule for weights")
    percentile: float = _option(99.99, "For the percentile rule")
    per_channel: bool = _option(False, "A weight scale per output channel")
    per_token: bool = _option(False, "A dynamic scale per input row of a linear layer")
    exact_pixels: bool = _option(False, "An 8-bit image keeps its own 256 levels")
    smoothing: bool = _option(False, "Move outliers from the input to the weight (SmoothQuant)")
    compensation: bool = _option(False, "Let later columns make up for each column's rounding (GPTQ)")
    bias_correction: bool = _option(False, "Add the mean output error to the bias")
    rounding: str = _option("nearest", "How values are rounded", choices=("nearest", "stochastic"))
    seed: int = _option(0, "For stochastic rounding")
    scope: tuple[str, ...] = _option((), "More sites to quantize: attention, extra, kv_cache", whole_model=True)
    include: tuple[str, ...] = _option((), "Globs of the only layers to quantize", whole_model=True)
    exclude: tuple[str, ...] = _option((), "Globs of layers to leave in float", whole_model=True)
    overrides: Mapping[str, Any] = _option({}, "From a glob to a recipe, or to changed options", whole_model=True)
    group_size: int = _option(0, "A weight scale per this many inputs of each output; 0 for none")
    input_zero_point: bool = _option(False, "Integer inputs are asymmetric")
    weight_zero_point: bool = _option(False, "Integer weights are asymmetric")
    quantize_head: bool | None = _option(None, "Of a language model; by default, yes except in block formats")
    target: str | None = _option(None, "Use only what this runtime runs", choices=TARGETS, whole_model=True)
    reduce_range: bool | None = _option(None, "For target=onnx: INT8 weights within ±64; by default, yes with GPTQ")
    bits: float | None = _option(None, "The best plan within this many stored bits a weight", whole_model=True)
    max_drop: float | None = _option(None, "The smallest plan that loses no more of the score", whole_model=True)
    input_bits: int | None = _option(None, "With bits or max_drop: 8 by default, 4, or 16 for weight-only")

    def __post_init__(self) -> None:
        for option in ("candidates", "weight_candidates"):
            object.__setattr__(self, option, tuple(map(get_format, several(getattr(self, option)))))
        for option in ("include", "exclude"):
            object.__setattr__(self, option, tuple(map(str, several(getattr(self, option)))))
        object.__setattr__(self, "scope", checked_scope(self.scope))
        self._check_values()
        self.variants()

    def _check_values(self) -> None:
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata["choices"]
            is_exempt = value is option.default or (option.name == "loss" and callable(value))
            if choices and value not in choices and not is_exempt:
                raise unknown(option.name, value, choices)
            if option.type in _KINDS_OF_VALUE:
                is_flag_for_a_number = option.type is int and isinstance(value, bool)
                if is_flag_for_a_number or not isinstance(value, option.type):  # type: ignore[arg-type]
                    raise ValueError(f"{option.name} must be {_KINDS_OF_VALUE[option.type]}, not {value!r}.")
        if not isinstance(self.percentile, int | float) or not 1 < self.percentile <= 100:
            raise ValueError(f"percentile must be above 1 and at most 100, such as 99.99, not {self.percentile!r}.")
        for name in ("bits", "max_drop"):
            if (limit := getattr(self, name)) is not None and not (
                type(limit) in (int, float) and 0 <= limit < math.inf
            ):
                raise ValueError(f"{name} must be a number from 0 up, not {limit!r}.")
        if self.input_bits not in (None, 4, 8, 16):
            raise ValueError(f"input_bits must be 4, 8 or 16, not {self.input_bits!r}.")
        if self.group_size < 0:
            raise ValueError(f"group_size must be a number of weights, such as 128, not {self.group_size}.")
        if not isinstance(self.overrides, Mapping):
            raise ValueError(f"overrides must map patterns of layer names to recipes, not {self.overrides!r}.")

    @property
    def weight_formats(self) -> tuple[Format, ...]:
        return self.weight_candidates or self.candidates

    @property
    def is_float(self) -> bool:
        """Whether it quantizes nothing at all."""
        return not any(variant.weight_formats for variant in self.variants())

    @property
    def patterns(self) -> tuple[str, ...]:
        return *self.include, *self.exclude, *map(str, self.overrides)

    @property
    def has_budget(self) -> bool:
        return self.bits is not None or self.max_drop is not None

    @property
    def wants_hessians(self) -> bool:
        """Below 8 bits, GPTQ gains much from all of a layer's input rows over a sample of them."""
        widths = (format.bits for own in self.variants() if own.compensation for format in own.weight_formats)
        return self.has_budget or min(widths, default=8) < 8

    @property
    def reads_data_twice(self) -> bool:
        return self.search == "exhaustive" or self.target == "onnx" or self.has_budget

    def _overridden(self, override: Any) -> "Recipe":
        if not isinstance(override, Mapping):
            return get_recipe(override, seed=self.seed)
        if shared := [
            option.name for option in fields(self) if option.metadata["whole_model"] and option.name in override
        ]:
            raise ValueError(f"{shared[0]} applies to the whole model, so an override cannot set it.")
        return get_recipe(self, **{**override, "overrides": {}})

    def for_layer(self, layer: str) -> "Recipe | None":
        """None where the layer stays in float. The last override that matches wins."""
        if (self.include and not matches(layer, *self.include)) or matches(layer, *self.exclude):
            return None
        found = [override for pattern, override in self.overrides.items() if matches(layer, pattern)]
        recipe = self._overridden(found[-1]) if found else self
        return recipe if recipe.weight_formats else None

    def quantizes_head(self, layer: str) -> bool:
        """For a language model's head, which `for_layer` covers. Naming it in full counts as asking for it."""
        if layer in (*self.include, *self.overrides):
            return True
        if self.target == "vllm":
            return False
        own = self.for_layer(layer) or self
        for wish in (self.quantize_head, own.quantize_head):
            if wish is not None:
                return wish
        return not self.has_budget and not any(format.block for format in (*own.candidates, *own.weight_candidates))

    def variants(self) -> list["Recipe"]:
        return [self, *map(self._overridden, self.overrides.values())]

    def changes(self) -> dict[str, Any]:
        """The options that differ from those of the built-in recipe of this name."""
        named = get_recipe(self.name) if self.name in RECIPE_NAMES else Recipe(self.name)
        return {key: value for key, value in vars(self).items() if value != getattr(named, key)}

    @property
    def label(self) -> str:
        """For tables: the name, with any options that a built-in recipe of that name does not have."""
        changes = _plain(self.changes()) if self.name in RECIPE_NAMES else {}
        return label_of(self.name, changes)

    def describe(self) -> dict[str, Any]:
        """The name, and the options that are not at their defaults, as plain data."""
        changed = {key: value for key, value in vars(self).items() if value != getattr(_DEFAULTS, key)}
        return _plain({"name": self.name, **changed})


def label_of(name: str, changes: Mapping[str, Any]) -> str:
    options = [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in changes.items() if key != "seed"]
    return f"{name} ({', '.join(options)})".replace('"', "") if options else name


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    if isinstance(value, Recipe | Format):
        return value.describe() if isinstance(value, Recipe) else value.unique_name
    return getattr(value, "__qualname__", type(value).__qualname__) if callable(value) else value


def several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def checked_scope(scope: str | Iterable[str]) -> tuple[str, ...]:
    for name in (names := several(scope)):
        if name not in SCOPES:
            raise unknown("scope", name, SCOPES)
    return tuple(name for name in SCOPES if name in names)


def matches(layer: str, *patterns: object) -> bool:
    """A pattern is a glob, and covers all that is inside the modules it names."""
    # Brackets are a set of characters in a glob, and an index in a layer's name. Both readings count.
    globs = {glob for pattern in map(str, patterns) for glob in (pattern, pattern.replace("[", "[[]"))}
    return any(fnmatchcase(layer, glob) or fnmatchcase(layer, f"{glob}[.[]*") for glob in globs)


_DEFAULTS = Recipe()


def _formats(names: str) -> tuple[Format, ...]:
    return tuple(map(get_format, names.split()))


_FP8, _FP6, _HIF8 = _formats("e5m2 e4m3 e3m4 e2m5"), _formats("e2m3 e3m2"), _formats("hif8")
_ALL = (*_FP8, get_format("int8"))
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("fp32"),
        Recipe("nia", _formats("e4m3fn")),
        Recipe("mixed_fp8", _FP8),
        Recipe("mixed_fp8_r", _FP8, selector="resolution"),
        Recipe("all_mixed", _ALL),
        Recipe("limited_mix", _ALL, same_family=True),
        Recipe("mixed_fp6", _FP6),
        Recipe("mixed_fp6_r", _FP6, selector="resolution"),
        Recipe("w4a8", _ALL, _formats("int4 e1m2fn e2m1fn e3m0fn"), weight_scale="clip"),
        Recipe("fp8", _formats("e4m3fn"), per_channel=True, per_token=True, quantize_head=False),
        Recipe("w8a8", _formats("int8"), per_channel=True, per_token=True, quantize_head=False),
        Recipe(
            "w4a16",
            weight_candidates=_formats("int4"),
            weight_scale="clip",
            group_size=128,
            compensation=True,
            quantize_head=False,
        ),
        Recipe("hif8_cast", _HIF8, input_scale="one", quantize_head=False),
        Recipe("hif8_quantile", _HIF8, input_scale="moving_average", quantize_head=False),
        Recipe("hif8_ofmr", _HIF8, input_scale="ofmr", weight_scale="ofmr"),
        Recipe(
            "auto",
            _formats("int8 uint8 e2m5 e3m4 e4m3fn"),
            input_scale="guarded_clip",
            per_channel=True,
            exact_pixels=True,
            smoothing=True,
            compensation=True,
            bias_correction=True,
        ),
    )
}
RECIPE_NAMES = (*RECIPES, *FORMAT_NAMES)
OPTIONS = tuple(option.name for option in fields(Recipe))


def get_recipe(recipe: str | Format | Recipe, /, **options: Any) -> Recipe:
    """Look up a recipe, or the one that uses a single format throughout, and change any of its options."""
    if isinstance(recipe, Format) or is_format_file(recipe):
        format = get_format(recipe)  # type: ignore[arg-type]
        recipe = Recipe(format.name, (format,))
    elif not isinstance(recipe, Recipe):
        name = str(recipe).lower()
        if name not in RECIPE_NAMES:
            raise unknown("format or recipe", name, RECIPE_NAMES)
        recipe = RECIPES.get(name) or Recipe(name, (get_format(name),))
    for option in options.keys() - OPTIONS:
        raise unknown("recipe option", option, OPTIONS)
    return replace(recipe, **options) if options else recipe
