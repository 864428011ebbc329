"""The `format=` choices, which are the library's recipes. config.yaml lists the options that change one."""

from hydra.core.config_store import ConfigStore

from quantlib.recipes import RECIPE_NAMES


def register() -> None:
    for name in RECIPE_NAMES:
        ConfigStore.instance().store(name, {"name": name}, group="format")
