"""A mapped netlist, run on many vectors at once: each wire holds one bit of each."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...codecs.cpu.compiling import jit
from .cells import Cell, Library

_WORDS = 8  # of 64 vectors each, at a time
Planes = np.ndarray  # uint64, by wire and then by word


@jit()
def _evaluate(gates: np.ndarray, inputs: Planes, watched: np.ndarray) -> Planes:
    """A literal is twice a node's number, plus 1 if it is inverted. Node 0 is false, then come the inputs."""
    nodes, first = np.zeros((1 + len(inputs) + len(gates), _WORDS), np.uint64), 1 + len(inputs)
    result = np.empty((len(watched), inputs.shape[1]), np.uint64)
    for start in range(0, inputs.shape[1], _WORDS):
        nodes[1:first] = inputs[:, start : start + _WORDS]
        for number in range(len(gates)):
            a, b = gates[number, 0], gates[number, 1]
            not_a, not_b = np.uint64(-(a & 1)), np.uint64(-(b & 1))
            for word in range(_WORDS):
                nodes[first + number, word] = (nodes[a >> 1, word] ^ not_a) & (nodes[b >> 1, word] ^ not_b)
        for number, literal in enumerate(watched):
            for word in range(_WORDS):
                result[number, start + word] = nodes[literal >> 1, word] ^ np.uint64(-(literal & 1))
    return result


def to_planes(rows: np.ndarray, bits: int) -> Planes:
    """From a row of little-endian bytes for each vector. Zeros fill whatever is lacking."""
    padded = np.zeros((-(-bits // 8), -(-len(rows) // (64 * _WORDS)) * 64 * _WORDS), np.uint8)
    padded[: rows.shape[1], : len(rows)] = rows.T
    by_bit = [np.packbits(padded & (1 << bit), 1, "little") for bit in range(8)]
    return np.stack(by_bit, 1).reshape(8 * len(padded), -1)[:bits].view(np.uint64)


class Netlist:
    def __init__(self, blif: str, library: Library, delay: float) -> None:
        """From ABC's BLIF, in which each gate follows those that it reads."""
        self.blif, self.delay, self.area = blif, delay, 0.0
        lines = [line.split() for line in blif.replace("\\\n", " ").splitlines() if line.startswith(".")]
        ports = {
            kind: [name for line in lines if line[0] == kind for name in line[1:]] for kind in (".inputs", ".outputs")
        }
        self._inputs = [_port_and_bit(name) for name in ports[".inputs"]]
        literals = {name: 2 * number for number, name in enumerate(ports[".inputs"], 1)}
        self._gate_list, loads = list[tuple[int, int]](), defaultdict[str, float](float)
        for kind, name, *connections in (line for line in lines if line[0] in (".gate", ".barbuf")):
            if kind == ".barbuf":
                literals[connections[0]] = literals[name]
                continue
            *inputs, (pin, net) = (own.split("=") for own in connections)
            if name in ("_const0_", "_const1_"):
                literals[net] = int(name == "_const1_")
                continue
            cell = library.cells[name]
            known = {"0": 0, "1": 1} | {cell.pins[own]: literals[source] for own, source in inputs}
            literals[net], self.area = self._literal(cell, cell.pins[pin], known), self.area + cell.area
            for own, source in inputs:
                loads[source] += cell.loads[own]
        self._gates = np.array(self._gate_list, np.int64).reshape(-1, 2)
        self._outputs = np.array([literals[name] for name in sorted(ports[".outputs"], key=_port_and_bit)])
        self._loaded, self.loads = np.array([literals[net] for net in loads]), np.array([*loads.values()])

    def _literal(self, cell: Cell, wire: Any, known: dict[Any, int]) -> int:
        if wire not in known:
            first, *second = (self._literal(cell, source, known) for source in cell.gates[wire])
            if second:
                self._gate_list.append((first, *second))  # type: ignore[arg-type]
            known[wire] = 2 * (len(self._inputs) + len(self._gate_list)) if second else first ^ 1
        return known[wire]

    def _run(self, ports: Mapping[str, Planes], watched: np.ndarray) -> Planes:
        return _evaluate(self._gates, np.stack([ports[port][bit] for port, bit in self._inputs]), watched)

    def outputs(self, ports: Mapping[str, Planes]) -> Planes:
        return self._run(ports, self._outputs)

    def nets(self, ports: Mapping[str, Planes]) -> Planes:
        """Each that has a load."""
        return self._run(ports, self._loaded)


def _port_and_bit(name: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.*)\[(\d+)\]", name)
    return (found[1], int(found[2])) if found else (name, 0)
