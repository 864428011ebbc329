"""The unit as logic: a generator in Amaranth, synthesis, and a check of the netlist. It needs the `hardware` extra."""

from importlib.util import find_spec

if not (find_spec("amaranth") and find_spec("pyosys")):
    raise ValueError("The RTL needs the hardware extra: pip install 'quantlib-fp8[hardware]'")

from .cells import Library
from .checking import check
from .design import Design
from .energy import energy
from .synthesis import SCRIPTS, synthesize
from .verilog import decoder_verilog, verilog, write_verilog

__all__ = [
    "SCRIPTS",
    "Design",
    "Library",
    "check",
    "decoder_verilog",
    "energy",
    "synthesize",
    "verilog",
    "write_verilog",
]
