"""Calibrate, select and apply in one call."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from .calibration import calibrate
from .formats import Format
from .recipes import Recipe, get_recipe
from .runtime.applying import apply, check_backend
from .selection import check_recipe, select

_CALIBRATION_OPTIONS = ("forward", "mask", "samples", "rows", "fold")


def quantize(
    model: nn.Module,
    batches: Iterable[Any] | None,
    recipe: str | Format | Recipe = "all_mixed",
    *,
    inplace: bool = False,
    backend: str | None = None,
    **options: Any,
) -> nn.Module:
    """`calibrate`, `select` and `apply` in one, with the options of all three."""
    feeding = {name: options.pop(name) for name in _CALIBRATION_OPTIONS if name in options}
    check_recipe(recipe := get_recipe(recipe, **options))
    check_backend(backend)
    if recipe.search == "exhaustive" and isinstance(batches, Iterator):
        raise ValueError("The exhaustive search reads the data twice: pass a list or a DataLoader, not an iterator.")
    # The calibration has a copy of the model, which goes before `apply` makes another.
    plan = select(calibrate(model, batches, seed=recipe.seed, scope=recipe.scope, **feeding), recipe, batches=batches)
    return apply(model, plan, inplace=inplace, backend=backend)
