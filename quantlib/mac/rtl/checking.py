"""Compare a netlist with the reference, bit for bit."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from ...formats import Format
from ..operands import used_codes
from ..summing import accumulate
from ..vectors import cases_for
from .design import Design
from .driving import cycles
from .netlist import Netlist, to_planes

Codes = tuple[np.ndarray, np.ndarray]
_CYCLES = 3  # of each sum
_WIDE_PAIRS = 1 << 16


def _used(format: Format) -> np.ndarray:
    return np.flatnonzero(used_codes(format))


def _single_products(a: Format, b: Format, positions: int, random: np.random.Generator) -> Codes:
    """Every pair of 8-bit codes, or every 16-bit code with some partner. Each is alone, at one of the positions."""
    if max(a.bits, b.bits) <= 8:
        pairs = [own.ravel() for own in np.meshgrid(_used(a), _used(b))]
    else:
        pairs = [random.permutation(np.resize(_used(own), _WIDE_PAIRS)) for own in (a, b)]
    count = len(pairs[0])
    codes = np.zeros((2, count, positions), np.uint16)
    codes[:, np.arange(count), random.integers(positions, size=count)] = pairs
    return codes[0], codes[1]


def _neighbours(format: Format, shape: tuple[int, int], random: np.random.Generator) -> np.ndarray:
    """Each row's magnitudes lie around one of its own, so that sums cancel, tie and underflow at every scale."""
    finite = [code for code in _used(format) if math.isfinite(format.code_values[code] or 0)]
    ranked = np.array(sorted(finite, key=lambda code: abs(format.code_values[code] or 0)))
    centres, spreads = random.uniform(size=(shape[0], 1)), 2 ** random.uniform(-9, 0, (shape[0], 1))
    places = (centres + spreads * random.normal(size=shape)).clip(0, 1)
    return ranked[(places * (len(ranked) - 1)).round().astype(int)]


def _trials(design: Design, a: Format, b: Format, sums: int, random: np.random.Generator) -> Iterator[Codes]:
    positions = design.products_per_cycle(a, b)
    shape = sums, _CYCLES * positions
    yield _single_products(a, b, positions, random)
    yield cases_for(a, b, design.unit, shape[1], random=0)[1:3]
    yield _neighbours(a, shape, random), _neighbours(b, shape, random)
    yield random.choice(_used(a), shape), random.choice(_used(b), shape)


def check(netlist: Netlist, design: Design, sums: int = 512, seed: int = 0) -> int:
    """Returns how many dot products agreed. The first that does not is an error."""
    random, count = np.random.default_rng(seed), 0
    for a, b in design.pairs:
        bits = design.result_bits(a, b)
        for codes in _trials(design, a, b, sums, random):
            *_, (_, total) = cycles(netlist, design, codes, (a, b))
            expected = accumulate(torch.from_numpy(codes[0]), torch.from_numpy(codes[1]), a, b, design.unit).registers()
            in_bytes = b"".join(own.to_bytes(-(-bits // 8), "little") for own in expected)
            differences = total[:bits] ^ to_planes(np.frombuffer(in_bytes, np.uint8).reshape(len(expected), -1), bits)
            is_wrong = np.unpackbits(
                np.bitwise_or.reduce(differences).view(np.uint8), count=len(expected), bitorder="little"
            )
            if is_wrong.any():
                first = is_wrong.argmax()
                terms = ", ".join(f"{x:x}*{y:x}" for x, y in zip(codes[0][first], codes[1][first], strict=True))
                raise ValueError(f"The netlist does not give {expected[first]:x} for {a} by {b}, on the codes {terms}.")
            count += len(expected)
    return count
