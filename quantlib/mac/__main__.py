"""Write the multiply-accumulate unit as Verilog, or test vectors for it, or report what a plan costs on it."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import get_args

from ..plan import Plan
from .costs import ENERGIES, cost, summary
from .operands import operand_format
from .unit import Order, Summation, Unit
from .vectors import write_vectors


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m quantlib.mac", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    # An option that is left out keeps write_vectors' default.
    vectors = commands.add_parser("vectors", help="write hex files for $readmemh", argument_default=argparse.SUPPRESS)
    vectors.add_argument("a_format")
    vectors.add_argument("b_format")
    vectors.add_argument("folder")
    vectors.add_argument("--length", type=int, help="products in each vector")
    vectors.add_argument("--random", type=int, help="how many random vectors follow the corner cases")
    vectors.add_argument("--seed", type=int)
    vectors.add_argument("--scale", type=float, help="the product of the operands' scales")
    vectors.add_argument("--out-format", help="convert the scaled result from FP32 to this format")
    logic = commands.add_parser("rtl", help="write Verilog with its test bench, synthesise it, and check the netlist")
    logic.add_argument("folder")
    logic.add_argument("formats", nargs="+")
    logic.add_argument("--liberty", help="a cell library; without one, the area is in transistors")
    report = commands.add_parser("cost", help="report a plan's MACs, cycles and energy, and the layers that cannot run")
    report.add_argument("plan", help="the path given to plan.save")
    report.add_argument("--energies", default=ENERGIES, help="a file that `make hardware` wrote")
    for command in (vectors, logic, report):
        unit = command.add_argument_group("the unit", argument_default=argparse.SUPPRESS)
        unit.add_argument("--width", type=int, help="products per lane and cycle")
        unit.add_argument("--summation", choices=get_args(Summation), help="of floats")
        unit.add_argument("--order", choices=get_args(Order), help="of the add tree")
        unit.add_argument("--window", type=int, help="bits kept of each aligned term")
        unit.add_argument("--accumulator-bits", type=int)
        unit.add_argument("--saturate", action="store_true", help="clamp instead of overflowing")
        unit.add_argument("--fp11-lanes", type=int, help="1 runs FP8 at FP16's rate")
    return parser


def _build(folder: str, formats: list[str], liberty: str | None, unit: Unit) -> None:
    from . import rtl

    design, library = rtl.Design(tuple(map(operand_format, formats)), unit), rtl.Library.read(liberty)
    print(f"Wrote mac.v, bench.v and {rtl.write_verilog(folder, design):,} vectors to {folder}.")
    print("a_format and b_format:", ", ".join(f"{number} is {own}" for number, own in enumerate(design.formats)))
    for script in rtl.SCRIPTS:
        netlist = rtl.synthesize(Path(folder, "mac.v").read_text(), library, script)
        size = f"{netlist.area:,.0f} {library.area_unit}, {netlist.delay:.3g} {library.delay_unit}"
        print(f"{script}: {size}. The netlist equals the reference on {rtl.check(netlist, design):,} dot products.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    try:
        unit = Unit(**{own.name: options.pop(own.name) for own in fields(Unit) if own.name in options})
        match options.pop("command"):
            case "vectors":
                print(f"Wrote {write_vectors(**options, unit=unit)} vectors to {options['folder']}.")
            case "rtl":
                _build(**options, unit=unit)
            case _:
                print(summary(cost(Plan.load(options["plan"]), unit, options["energies"])))
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
