"""Recipes: which formats compete at each site, how their scales are set, and how the winner is picked."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any

from .errors import unknown
from .formats import FORMAT_NAMES, Format, get_format

SCOPES = ("attention", "extra")
_SCALE_RULES = ("minmax", "moving_average", "percentile", "clip", "guarded_clip", "ofmr", "one")
_CHOICES = {
    "selector": ("output_mse", "resolution", "log_resolution"),
    "input_scale": _SCALE_RULES,
    "weight_scale": _SCALE_RULES,
    "search": ("sampled", "exhaustive"),
    "rounding": ("nearest", "stochastic"),
}
_WHOLE_MODEL_OPTIONS = ("name", "search", "scope", "include", "exclude", "overrides")


@dataclass(frozen=True)
class Recipe:
    """docs/recipes.md explains each option."""

    name: str = "custom"
    candidates: tuple[str, ...] = ()
    weight_candidates: tuple[str, ...] = ()  # if they differ from the inputs'
    same_family: bool = False  # both sides INT, or both FP
    selector: str = "output_mse"
    loss: str | Callable[[Any, Any], Any] = "mse"  # or "cosine", or loss(output, float_output)
    search: str = "sampled"
    input_scale: str = "minmax"
    weight_scale: str = "minmax"
    percentile: float = 99.99
    per_channel: bool = False
    per_token: bool = False
    exact_pixels: bool = False
    smoothing: bool = False
    compensation: bool = False
    bias_correction: bool = False
    rounding: str = "nearest"
    seed: int = 0
    scope: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    # Pattern of layer names: a recipe's or format's name, or the options that change there.
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for option in ("candidates", "weight_candidates"):
            object.__setattr__(self, option, tuple(get_format(name).name for name in several(getattr(self, option))))
        for option in ("include", "exclude"):
            object.__setattr__(self, option, tuple(map(str, several(getattr(self, option)))))
        object.__setattr__(self, "scope", checked_scope(self.scope))
        for option, choices in {**_CHOICES, **({} if callable(self.loss) else {"loss": ("mse", "cosine")})}.items():
            if getattr(self, option) not in choices:
                raise unknown(option, getattr(self, option), choices)
        for slot in fields(self):
            if slot.type in (bool, int) and type(getattr(self, slot.name)) is not slot.type:
                kind = "true or false" if slot.type is bool else "a whole number"
                raise ValueError(f"{slot.name} must be {kind}, not {getattr(self, slot.name)!r}.")
        if not isinstance(self.percentile, int | float) or not 1 < self.percentile <= 100:
            raise ValueError(f"percentile must be above 1 and at most 100, such as 99.99, not {self.percentile!r}.")
        if self.weight_candidates and not self.candidates:
            raise ValueError("weight_candidates needs candidates for the inputs too.")
        if not isinstance(self.overrides, Mapping):
            raise ValueError(f"overrides must map patterns of layer names to recipes, not {self.overrides!r}.")
        for override in self.overrides.values():
            self._overridden(override)

    def _overridden(self, override: Any) -> "Recipe":
        if not isinstance(override, Mapping):
            return get_recipe(override, seed=self.seed)
        if shared := set(override) & set(_WHOLE_MODEL_OPTIONS):
            raise ValueError(f"{shared.pop()} applies to the whole model, so an override cannot set it.")
        return get_recipe(self, **{**override, "overrides": {}})

    def for_layer(self, layer: str) -> "Recipe | None":
        """None where the layer stays in float. The last override that matches wins."""
        if (self.include and not matches(layer, *self.include)) or matches(layer, *self.exclude):
            return None
        found = [override for pattern, override in self.overrides.items() if matches(layer, pattern)]
        recipe = self._overridden(found[-1]) if found else self
        return recipe if recipe.candidates else None

    def variants(self) -> list["Recipe"]:
        return [self, *map(self._overridden, self.overrides.values())]

    def describe(self) -> dict[str, Any]:
        """The name, and the options that are not at their defaults, as plain data."""
        changed = {key: value for key, value in vars(self).items() if value != getattr(_DEFAULTS, key)}
        return _plain({"name": self.name, **changed})


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    if isinstance(value, Recipe | Format):
        return value.describe() if isinstance(value, Recipe) else value.name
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
    return any(
        layer == glob or fnmatchcase(layer, glob) or fnmatchcase(layer, f"{glob}[.[]*") for glob in map(str, patterns)
    )


_DEFAULTS = Recipe()
_FP8 = ("e5m2", "e4m3", "e3m4", "e2m5")
_FP6 = ("e2m3", "e3m2")
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("fp32"),
        Recipe("nia", ("e4m3fn",)),
        Recipe("mixed_fp8", _FP8),
        Recipe("mixed_fp8_r", _FP8, selector="resolution"),
        Recipe("all_mixed", (*_FP8, "int8")),
        Recipe("limited_mix", (*_FP8, "int8"), same_family=True),
        Recipe("mixed_fp6", _FP6),
        Recipe("mixed_fp6_r", _FP6, selector="resolution"),
        Recipe("w4a8", (*_FP8, "int8"), ("int4", "e1m2fn", "e2m1fn", "e3m0fn"), weight_scale="clip"),
        Recipe("hif8_cast", ("hif8",), input_scale="one"),
        Recipe("hif8_quantile", ("hif8",), input_scale="moving_average"),
        Recipe("hif8_ofmr", ("hif8",), input_scale="ofmr", weight_scale="ofmr"),
        Recipe(
            "auto",
            ("int8", "uint8", "e2m5", "e3m4", "e4m3fn"),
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
    if not isinstance(recipe, Recipe):
        name = recipe.name if isinstance(recipe, Format) else str(recipe).lower()
        if name not in RECIPE_NAMES:
            raise unknown("format or recipe", name, RECIPE_NAMES)
        recipe = RECIPES.get(name) or Recipe(name, (name,))
    for option in options.keys() - OPTIONS:
        raise unknown("recipe option", option, OPTIONS)
    return replace(recipe, **options) if options else recipe
