"""From Verilog to a netlist of a library's cells, with its area and delay."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import xxhash

from ...errors import unknown
from ...files import write_text
from . import yosys
from .cells import Library
from .netlist import Netlist

# How ABC maps. Each moves an area by up to a fifth, so one alone cannot settle a difference of a few percent.
SCRIPTS = {"nf": "&get -n; &nf -R 1000; &put", "amap": "dc2; amap -m"}
# Booth's recoding pays for a wide multiplier, and not for a narrow one.
MULTIPLIERS = ("booth", "alumacc")
_TO_GATES = (
    "read_verilog design.v; hierarchy -top {top}; proc; flatten; opt -fast; wreduce; opt_clean; {multiplier}; "
    "alumacc; techmap; aigmap; opt_clean; write_aiger -symbols out"
)
_TO_CELLS = (
    "read_lib -X *lpflow* -X *probe* -X *dly* cells.lib; read_aiger gates.aig; strash; {script}; "
    "topo; buffer -p -N 10; topo; stime; write_blif out"
)


@lru_cache(maxsize=len(MULTIPLIERS))
def _gates(verilog: str, top: str, multiplier: str) -> bytes:
    return yosys.run(yosys.YOSYS, _TO_GATES.format(top=top, multiplier=multiplier), {"design.v": verilog.encode()})[0]


def _mapped(gates: bytes, library: Library, script: str) -> tuple[float, float, str]:
    inputs = {"gates.aig": gates, "cells.lib": library.text}
    blif, printed = yosys.run(yosys.ABC, _TO_CELLS.format(script=SCRIPTS[script]), inputs)
    if not (found := re.search(r"Area\s*=\s*([\d.]+).*Delay\s*=\s*([\d.]+) ps", printed)):
        raise ValueError(f"ABC gives no area and delay in {library.name}: {printed.strip().splitlines()[-1]}")
    return float(found[1]), float(found[2]) / 1000, blif.decode()


def synthesize(
    verilog: str,
    library: Library | None = None,
    script: str = "nf",
    *,
    top: str = "mac_cycle",
    cache: Path | None = None,
    multipliers: Sequence[str] = MULTIPLIERS,
) -> Netlist:
    """The smallest netlist with any kind of multiplier. `cache` is a folder that keeps it for the next call."""
    if script not in SCRIPTS:
        raise unknown("script", script, SCRIPTS)
    library = library or Library.read()
    recipe = repr((verilog, top, SCRIPTS[script], multipliers, _TO_GATES, _TO_CELLS, yosys.VERSION))
    path = cache and cache / f"{xxhash.xxh3_64_hexdigest(recipe.encode() + library.text)}.json"
    if path and path.exists():
        _, delay, blif = json.loads(path.read_bytes())
    else:
        _, delay, blif = smallest = min(_mapped(_gates(verilog, top, own), library, script) for own in multipliers)
        if path:
            write_text(path, json.dumps(smallest))
    return Netlist(blif, library, delay)
