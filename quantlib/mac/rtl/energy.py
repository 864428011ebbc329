"""Relative energy: the capacitance that a netlist switches for each product."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from ...formats import Format
from ..operands import indices_of, operand_format
from .design import Design
from .driving import cycles
from .netlist import Netlist, to_planes


def energy(
    netlist: Netlist, design: Design, a_codes: Tensor, b_codes: Tensor, a_format: str | Format, b_format: str | Format
) -> float:
    """In the library's unit of capacitance. Each row is a dot product of several cycles, and no net glitches."""
    formats = operand_format(a_format), operand_format(b_format)
    if formats not in design.pairs:
        raise ValueError(f"The design does not multiply {formats[0]} by {formats[1]}.")
    step = design.products_per_cycle(*formats)
    if a_codes.ndim != 2 or a_codes.shape != b_codes.shape or a_codes.shape[1] < 2 * step:
        raise ValueError(f"Energy needs two matrices of codes of one shape, with at least {2 * step} in a row.")
    length = a_codes.shape[1] // step * step
    a, b = (indices_of(own[:, :length], format) for own, format in zip((a_codes, b_codes), formats, strict=True))
    is_used = to_planes(np.ones((len(a), 1), np.uint8), 1)
    nets = (netlist.nets(ports) & is_used for ports, _ in cycles(netlist, design, (a, b), formats))
    toggles = sum(np.bitwise_count(before ^ after).sum(1) for before, after in pairwise(nets))
    return float(toggles @ netlist.loads) / (len(a) * (length - step))
