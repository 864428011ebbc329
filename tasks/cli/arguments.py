"""Check the words on the command line before Hydra parses them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from quantlib.errors import unknown
from quantlib.formats import is_format_file
from quantlib_conf.format import FORMAT_OPTIONS

from ..settings import DEFAULT_MODEL, model_options, options_of, read_yaml, table_options

_GROUPS = ("model", "format", "data", "table")
_PATH_KEYS = (
    "output",
    "weights",
    "data.root",
    "data.path",
    "data.calibration_path",
    "model.checkpoint",
    "model.name",
    "gate.baseline",
    "format.name",
    "liberty",
)
_OWN_CONFIG_FLAGS = ("--config-", "-cd", "-cp", "-cn", "hydra.searchpath")


def is_sweep(arguments: list[str]) -> bool:
    return "-m" in arguments or "--multirun" in arguments


def checked_arguments(arguments: list[str]) -> list[str]:
    """Refuse a mistyped key or choice, and quote the paths that Hydra's grammar would trip over."""
    overrides = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    if not any(argument.startswith(_OWN_CONFIG_FLAGS) for argument in arguments):
        for key, value in overrides.items():
            _check_override(key, value)
    if "table" in overrides and "format" in overrides:
        raise ValueError("A table has its own formats. Leave out format=, or set table.columns.")
    if "formats" in overrides and overrides.keys() & {"format", "table"}:
        raise ValueError("formats= lists all that are compared. Leave out format= and table=.")
    checked = [_for_hydra(argument, is_sweep(arguments)) for argument in arguments]
    if "table" in overrides and overrides.get("model") == DEFAULT_MODEL:
        # The configuration alone would not show that the user has asked for this model.
        checked.insert(checked.index(f"model={DEFAULT_MODEL}"), f"table.models=[{DEFAULT_MODEL}]")
    return checked


def _for_hydra(argument: str, has_lists: bool) -> str:
    key, _, value = argument.partition("=")
    if key == "format" and is_format_file(value):
        key = "format.name"
    if key == "formats" and value != "null" and not value.startswith("["):
        return f"{key}=[{value}]"
    if key not in _PATH_KEYS or value == "null" or value.startswith(("'", '"')):
        return argument
    if has_lists and "," in value:
        return f"{key}={value}"
    # In Hydra's quotes, backslashes are special only before a quote, the closing one included.
    escaped = re.sub(r"(\\+)(?='|$)", r"\1\1", value).replace("'", "\\'")
    return f"{key}='{escaped}'"


def _check_override(key: str, value: str) -> None:
    if key.startswith(("-", "+", "~", "hydra")):
        return
    if key in _GROUPS:
        _check_choices(key, value)
    elif key not in (known := _known_keys()):
        raise unknown("key", key, known)


def _check_choices(group: str, value: str) -> None:
    if group == "format" and is_format_file(value):
        return
    if "(" in value:  # one of Hydra's functions, such as glob(*)
        return
    for choice in value.split(","):
        if choice not in options_of(group):
            raise unknown(group, choice, options_of(group))


def _known_keys() -> list[str]:
    keys = [*_keys(read_yaml("config"))]
    keys += [f"format.{option}" for option in ("name", *FORMAT_OPTIONS)]
    for group, options in (("model", model_options), ("table", table_options)):
        for name in options_of(group):
            keys += _keys(options(name), f"{group}.")
    return list(dict.fromkeys(keys))


def _keys(node: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        yield f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _keys(value, f"{prefix}{key}.")
