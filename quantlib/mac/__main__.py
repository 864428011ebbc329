"""Write test vectors for the multiply-accumulate unit, or report what a plan costs on it."""

import argparse
from collections.abc import Sequence
from typing import get_args

from ..plan import Plan
from .costs import cost, summary
from .unit import DEFAULT_UNIT, Order, Unit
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
    vectors.add_argument("--order", choices=get_args(Order), default=DEFAULT_UNIT.order, help="of the add tree")
    vectors.add_argument("--saturate", action="store_true", default=False, help="clamp instead of overflowing")
    report = commands.add_parser("cost", help="report a plan's MACs and cycles, and the layers that cannot run")
    report.add_argument("plan", help="the path given to plan.save")
    for command in (vectors, report):
        command.add_argument("--width", type=int, default=DEFAULT_UNIT.width, help="products per lane and cycle")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    try:
        unit = Unit(**{name: options.pop(name) for name in ("width", "order", "saturate") if name in options})
        if options.pop("command") == "vectors":
            print(f"Wrote {write_vectors(**options, unit=unit)} vectors to {options['folder']}.")
        else:
            print(summary(cost(Plan.load(options["plan"]), unit)))
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
