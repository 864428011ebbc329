"""The `format=` choices and the `format.*` options, which are the library's recipes and their options."""

from hydra.core.config_store import ConfigStore

from quantlib.recipes import OPTIONS, RECIPE_NAMES

# The run's own `seed` serves as the recipe's.
FORMAT_OPTIONS = tuple(option for option in OPTIONS if option not in ("name", "seed"))


def register() -> None:
    """An option that is left at null keeps the recipe's own value."""
    for name in RECIPE_NAMES:
        ConfigStore.instance().store(
            name, {"name": name, **dict.fromkeys(FORMAT_OPTIONS)}, group="format", replace=True
        )
