"""The text of --help."""

import re
import textwrap
from dataclasses import fields

from quantlib.recipes import RECIPES, Recipe
from quantlib_conf.format import FORMAT_OPTIONS

from ..settings import CONF, options_of

_OPENING = """\
usage: quantlib-run [-m] KEY=VALUE ...

Quantize a model, and measure what that costs in accuracy.

  quantlib-run model=hf model.name=NAME data.path=FILE formats=[int8,fp8,auto]   which format to use
  quantlib-run model=resnet50 format=auto export=safetensors                     one format, and the model to ship
  quantlib-run model=resnet50 format=int8 gate.max_drop=1                        exit with 3 if it loses more
  quantlib-run table=table2                                                      one of the paper's tables

-m sweeps over values with commas between them. --hydra-help shows Hydra's own flags."""


def usage() -> str:
    choices = {group: options_of(group) for group in ("model", "data", "table")}
    choices["format"] = [*RECIPES, "or any number format, such as int8, e4m3fn, hif8, mxfp4 or nvfp4"]
    groups = [
        textwrap.fill(f"{group}= {', '.join(names)}", 116, subsequent_indent="  ") for group, names in choices.items()
    ]
    options = [f"format.{own.name:<18} {own.metadata['help']}" for own in fields(Recipe) if own.name in FORMAT_OPTIONS]
    config = (CONF / "config.yaml").read_text(encoding="utf-8")
    described = re.sub(r"(?m)^(defaults|hydra):\n(  .*\n)*", "", config).strip()
    parts = [
        _OPENING,
        "\n".join(groups),
        "Settings, with their defaults. An indented one is set as eval.limit=200.",
        described,
        "A recipe's options, for each format that runs:",
        "\n".join(options),
    ]
    return "\n\n".join(parts)
