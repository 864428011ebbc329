"""A design as Verilog, with a test bench and its vectors."""

from functools import partial
from pathlib import Path

import jinja2
from amaranth import Const, Mux, Signal
from amaranth.back import rtlil

from ...files import write_text
from ...formats import Format
from ..vectors import write_vectors
from . import yosys
from .circuit import Bits, Circuit, Part, define
from .decoders import decode, layout_of
from .design import Design, slot_bits
from .generator import Cycle

_BENCH_CYCLES = 3


def _as_verilog(*texts: str) -> str:
    script = "read_rtlil design.il; proc -norom; opt_clean; write_verilog -noattr out"
    return yosys.run(yosys.YOSYS, script, {"design.il": "\n".join(texts).encode()})[0].decode()


def verilog(design: Design) -> str:
    """`mac_cycle` is the logic, and `mac_unit` adds the accumulator's register."""

    def cycle(circuit: Circuit, **ports: Bits) -> dict[str, Bits]:
        return {"next_total": Cycle(circuit, design, **ports).next_total()}

    top = Circuit(parts := dict[str, Part]())
    inputs = {name: Signal(bits, name=name) for name, bits in design.ports.items() if name != "total"}
    first, valid = Signal(name="first"), Signal(name="valid")
    accumulator = Signal(design.ports["total"], name="accumulator")
    result = top.part("mac_cycle", cycle, **inputs, total=Mux(first, 0, accumulator))["next_total"]
    with top.module.If(valid):
        top.module.d.sync += accumulator.eq(result)
    unit = rtlil.convert(top.module, "mac_unit", ports=[*inputs.values(), first, valid, accumulator], emit_src=False)
    return _as_verilog(unit, *(part.rtlil for part in parts.values()))


def decoder_verilog(format: Format) -> str:
    """One format's decoder alone, as `mac_decoder`."""
    parts: dict[str, Part] = {}
    build = partial(decode, formats=[format], layout=layout_of([format], False), chosen=Const(1, 1))
    define(parts, "mac_decoder", build, {f"code{slot_bits(format)}": slot_bits(format)})
    return _as_verilog(parts["mac_decoder"].rtlil)


def write_verilog(folder: str | Path, design: Design, random: int = 64, seed: int = 0) -> int:
    """Write mac.v, bench.v, and a folder of vectors for each pair of formats. Returns the number of vectors."""
    folder, tests = Path(folder), []
    write_text(folder / "mac.v", verilog(design))
    for a, b in design.pairs:
        selects, step = [design.formats.index(own) for own in (a, b)], design.products_per_cycle(a, b)
        own = "vectors/{}-{}".format(*selects)
        count = write_vectors(
            folder / own, a, b, unit=design.unit, length=_BENCH_CYCLES * step, random=random, seed=seed
        )
        slots = [slot_bits(a), slot_bits(b)]
        tests.append({"folder": own, "count": count, "step": step, "selects": selects, "slots": slots})
        tests[-1]["bits"] = design.result_bits(a, b)
    template = jinja2.Template(Path(__file__).with_name("bench.v.jinja").read_text(), trim_blocks=True)
    write_text(folder / "bench.v", template.render(tests=tests, cycles=_BENCH_CYCLES, **design.ports))
    return sum(test["count"] for test in tests)  # type: ignore[misc]
