"""Put dot products on a netlist's ports, a cycle at a time."""

from collections.abc import Iterator

import numpy as np

from ...formats import Format
from .design import Design, slot_bits
from .netlist import Netlist, Planes, to_planes


def cycles(
    netlist: Netlist, design: Design, codes: tuple[np.ndarray, np.ndarray], formats: tuple[Format, Format]
) -> Iterator[tuple[dict[str, Planes], Planes]]:
    """Each cycle's inputs and the total that they give. Each row of codes is a dot product."""
    count, length = codes[0].shape
    step, widths = design.products_per_cycle(*formats), design.ports
    ports = {"total": to_planes(np.zeros((count, 0), np.uint8), widths["total"])}
    for side, format in zip("ab", formats, strict=True):
        select = np.full((count, 1), design.formats.index(format), np.uint8)
        ports[f"{side}_format"] = to_planes(select, widths[f"{side}_format"])
    for start in range(0, length, step):
        for side, own, format in zip("ab", codes, formats, strict=True):
            slots = np.ascontiguousarray(own[:, start : start + step], f"<u{slot_bits(format) // 8}")
            ports[side] = to_planes(slots.view(np.uint8), widths[side])
        total = netlist.outputs(ports)
        yield ports, total
        ports = ports | {"total": total}
