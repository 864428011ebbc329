"""A library of standard cells: a Liberty file's, or else plain CMOS gates whose area is their transistors."""

import gzip
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from . import yosys

# name: function, transistors, and the logical effort and parasitic delay of Sutherland, Sproull and Harris (1999)
_GATES = {
    "INV": ("!A", 2, 1, 1),
    "BUF": ("A", 4, 1, 4),
    "NAND2": ("!(A&B)", 4, 4 / 3, 2),
    "NAND3": ("!(A&B&C)", 6, 5 / 3, 3),
    "NOR2": ("!(A|B)", 4, 5 / 3, 2),
    "NOR3": ("!(A|B|C)", 6, 7 / 3, 3),
    "AOI21": ("!((A&B)|C)", 6, 2, 7 / 3),
    "OAI21": ("!((A|B)&C)", 6, 2, 7 / 3),
    "AOI22": ("!((A&B)|(C&D))", 8, 2, 4),
    "OAI22": ("!((A|B)&(C|D))", 8, 2, 4),
    "XOR2": ("(A&!B)|(!A&B)", 10, 4, 4),
    "XNOR2": ("(A&B)|(!A&!B)", 10, 4, 4),
    "LOW": ("0", 0, 0, 0),
    "HIGH": ("1", 0, 0, 0),
}
_HEADER = """library(cmos) { time_unit: "1ns"; capacitive_load_unit(1, ff); delay_model: table_lookup;
lu_table_template(by_load) { variable_1: input_net_transition; variable_2: total_output_net_capacitance;
index_1("0, 1"); index_2("0, 100"); }
"""
_FANOUT_OF_FOUR = 5  # an inverter's delay, in the units of logical effort


def _gate(name: str, function: str, transistors: int, effort: float, parasitic: float) -> str:
    pins = sorted({*re.findall("[A-D]", function)})
    drive = 4 if name == "BUF" else 1
    delays = f'"{parasitic / _FANOUT_OF_FOUR}, {(parasitic + 100 / drive) / _FANOUT_OF_FOUR}"'
    tables = {
        "cell_rise": delays,
        "cell_fall": delays,
        "rise_transition": '"0.1, 0.1"',
        "fall_transition": '"0.1, 0.1"',
    }
    timing = " ".join(
        f'{key}(by_load) {{ index_1("0, 1"); index_2("0, 100"); values({row}, {row}); }}' for key, row in tables.items()
    )
    arcs = "".join(f'timing() {{ related_pin: "{pin}"; timing_sense: non_unate; {timing} }}\n' for pin in pins)
    inputs = "".join(f"pin({pin}) {{ direction: input; capacitance: {effort}; }}\n" for pin in pins)
    output = f'pin(Y) {{ direction: output; function: "{function}";\n{arcs}}}'
    return f"cell({name}) {{ area: {transistors};\n{inputs}{output} }}\n"


class Cell(NamedTuple):
    area: float
    loads: dict[str, float]  # each input pin's capacitance
    pins: dict[str, Any]  # each pin's wire in `gates`
    gates: dict[Any, tuple[Any, ...]]  # by the wire that it drives: two wires for an AND, and one for a NOT


@dataclass(frozen=True)
class Library:
    name: str
    text: bytes = field(repr=False)
    area_unit: str = "µm²"
    delay_unit: str = "ns"

    @classmethod
    def read(cls, path: str | Path | None = None) -> "Library":
        """A Liberty file, which may be gzipped."""
        if path is None:
            text = _HEADER + "".join(_gate(name, *gate) for name, gate in _GATES.items()) + "}\n"
            return cls("CMOS gates", text.encode(), "transistors", "FO4")
        path = Path(path).expanduser()
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read()
        if not (name := re.search(rb'\blibrary\s*\(\s*"?([^")]+)', content)):
            raise ValueError(f"{path} is not a Liberty file: it has no library group.")
        return cls(name[1].decode(errors="replace").strip(), content)

    @cached_property
    def cells(self) -> dict[str, Cell]:
        script = "read_liberty -ignore_miss_func -ignore_miss_dir -ignore_miss_data_latch lib; aigmap; opt_clean"
        # Only its reading as black boxes keeps the areas and capacitances.
        logic, boxes = (
            json.loads(yosys.run(yosys.YOSYS, f"{own}; write_json out", {"lib": self.text})[0])["modules"]
            for own in (script, "read_liberty -lib -ignore_miss_dir lib")
        )
        return {name: _cell(module, boxes[name]) for name, module in logic.items()}


def _cell(module: dict[str, Any], box: dict[str, Any]) -> Cell:
    inputs = [name for name, port in module["ports"].items() if port["direction"] == "input"]
    loads = {name: float(box["netnames"][name]["attributes"].get("capacitance", 0)) for name in inputs}
    wires = [gate["connections"] for gate in module["cells"].values() if gate["type"] in ("$_AND_", "$_NOT_")]
    gates = {own["Y"][0]: tuple(own[pin][0] for pin in "AB" if pin in own) for own in wires}
    pins = {name: port["bits"][0] for name, port in module["ports"].items()}
    return Cell(float(box["attributes"].get("area", 0)), loads, pins, gates)
