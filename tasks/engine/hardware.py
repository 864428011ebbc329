"""Synthesise each design, check its netlist, and run a real layer's codes through it."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import quantlib as ql
from quantlib.mac import rtl
from quantlib.mac.operands import WIDE_FORMATS, operand_format

from ..metrics.readings import DECODERS, name_of
from ..task import Task
from .planning import calibrate

Record = dict[str, Any]
Layer = tuple[Tensor, Tensor]  # rows of its input, each beside a row of its weight
_ROWS, _LEAST_PRODUCTS = 512, 128


def busiest_layer(task: Task) -> tuple[str, Layer]:
    """Among those whose sums take several cycles."""
    calibration = calibrate(task)
    layers = [own for own in calibration.sites.values() if own.weight is not None and own.site.groups == 1]
    if not (layers := [own for own in layers if own.rows and own.site.reduction >= _LEAST_PRODUCTS]):
        raise ValueError(f"{task.cfg.model.label} has no layer with sums of {_LEAST_PRODUCTS} products, for energy.")
    seen = max(layers, key=lambda own: own.site.macs)
    assert seen.rows is not None
    x, weight = seen.rows.values[seen.rows.is_uniform][:_ROWS].flatten(1).float().cpu(), seen.matrix()[0].cpu()
    return seen.site.layer, (x, weight[torch.arange(len(x)) % len(weight)])


def _codes(x: Tensor, format: ql.Format) -> Tensor:
    if format.name in WIDE_FORMATS:
        return x.to(WIDE_FORMATS[format.name][2]).view(torch.uint16)
    return ql.encode(x, format, x.abs().max() / format.target)


def measure(designs: list[rtl.Design], library: rtl.Library, layer: Layer | None, cache: Path) -> Iterator[Record]:
    """A record for each design, script and pair of formats. A netlist that differs from the reference is an error."""
    synthesize = partial(rtl.synthesize, library=library, cache=cache)
    shared = {"library": library.name, "area_unit": library.area_unit, "delay_unit": library.delay_unit}
    for design in tqdm(designs, "synthesising", leave=False, disable=None):
        verilog = rtl.verilog(design)
        for script in rtl.SCRIPTS:
            netlist = synthesize(verilog, script=script)
            record: Record = {"design": name_of(design.formats), "unit": design.unit.label, "script": script, **shared}
            record |= {"area": netlist.area, "delay": netlist.delay, "checked": rtl.check(netlist, design)}
            for a, b in design.pairs:
                energy = layer and rtl.energy(netlist, design, _codes(layer[0], a), _codes(layer[1], b), a, b)
                yield record | {"input_format": a.name, "weight_format": b.name, "energy": energy}
    for name, script in product(DECODERS, rtl.SCRIPTS):
        netlist = synthesize(rtl.decoder_verilog(operand_format(name)), script=script, top="mac_decoder")
        sizes = {"area": netlist.area, "delay": netlist.delay}
        yield {"design": name, "unit": "decoder", "script": script, **shared, **sizes}
