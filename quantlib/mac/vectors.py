"""Test vectors for an RTL bench: corner cases and seeded random ones, in hex that $readmemh loads."""

import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..formats import Format
from .datapath import dot
from .operands import multiplier_for, operand_format
from .summing import accumulate
from .unit import DEFAULT_UNIT, Unit


class Case(NamedTuple):
    name: str
    # The pair of codes at each position. Code 0, which is zero in every format, fills the rest.
    terms: dict[int, tuple[int, int]]
    bias: float = 0


def _codes_by_value(format: Format) -> dict[float, int]:
    return {value: code for code, value in enumerate(format.code_values) if value and math.isfinite(value)}


def _landmarks(format: Format) -> dict[str, int]:
    """A code for each value at which a decoder's behaviour changes, by the value's name."""
    smallest = min(filter(None, map(abs, format.finite_values)))
    normal = format.min_step * 2**format.mantissa_bits
    magnitudes = (0, smallest, normal - format.min_step, normal, 1, format.max, math.inf)
    return {
        f"{value:g}": code
        for code, value in enumerate(format.code_values)
        if value is not None and (abs(value) in magnitudes or math.isnan(value))
    }


def _corner_cases(a: Format, b: Format, length: int, unit: Unit) -> Iterator[Case]:
    for (a_name, a_code), (b_name, b_code) in product(_landmarks(a).items(), _landmarks(b).items()):
        yield Case(f"{a_name} * {b_name}, in the last position", {length - 1: (a_code, b_code)})
    a_codes, b_codes = _codes_by_value(a), _codes_by_value(b)
    limit = 2**31 - 1 if a.is_integer else float(np.finfo(np.float32).max)
    for x, y in product(*(sorted({format.min, format.max} - {0}) for format in (a, b))):
        terms = dict.fromkeys(range(length), (a_codes[x], b_codes[y]))
        yield Case(f"{x:g} * {y:g}, in every position", terms)
        yield Case(f"{x:g} * {y:g}, in every position, and the largest bias", terms, math.copysign(limit, x * y))
    if a.is_integer:
        return
    powers = [[value for value in codes if abs(math.frexp(value)[0]) == 0.5] for codes in (a_codes, b_codes)]
    pairs = {x * y: (a_codes[x], b_codes[y]) for x, y in product(*powers) if 2.0**-126 <= abs(x * y) <= limit}
    if not pairs:
        return
    large, small = max(pairs), min(map(abs, pairs))
    # The neighbour, half way along the tree, the second lane, and the next cycle.
    for far in sorted({2, unit.width // 2, unit.width, 2 * unit.width} & {*range(2, length)}):
        yield Case(f"cancellation, with position {far}", {0: pairs[large], 1: pairs[small], far: pairs[-large]})
        if (ulp := large * 2.0**-23) / 2 in pairs:
            yield Case(f"tie down to even, with position {far}", {0: pairs[large], far: pairs[ulp / 2]})
            yield Case(f"tie up to even, with position {far}", {0: pairs[large], 1: pairs[ulp], far: pairs[ulp / 2]})
    yield Case("tie down to even, with the bias", {0: pairs[large]}, large * 2.0**-24)
    yield Case("tie up to even, with the bias", {0: pairs[large]}, large * 3 * 2.0**-24)


def _random_cases(a: Format, b: Format, length: int, count: int, seed: int) -> Iterator[Case]:
    generator = np.random.default_rng(seed)
    # Sums over the whole of bf16's range nearly always overflow.
    pools = [[0, *(code for value, code in _codes_by_value(f).items() if abs(value) < 2**32)] for f in (a, b)]
    for _ in range(count):
        codes = zip(*(generator.choice(pool, length) for pool in map(np.array, pools)), strict=True)
        yield Case("random", dict(enumerate(codes)), int(generator.integers(-1000, 1000)))


def cases_for(
    a: Format, b: Format, unit: Unit, length: int, random: int, seed: int = 0
) -> tuple[list[Case], np.ndarray, np.ndarray]:
    """With each operand's codes, a row for each case."""
    cases = [*_corner_cases(a, b, length, unit), *_random_cases(a, b, length, random, seed)]
    codes = np.zeros((len(cases), length, 2), np.int32)
    for row, case in zip(codes, cases, strict=True):
        row[list(case.terms)] = list(case.terms.values())
    return cases, codes[..., 0], codes[..., 1]


def write_vectors(
    folder: str | Path,
    a_format: str | Format,
    b_format: str | Format,
    *,
    unit: Unit = DEFAULT_UNIT,
    length: int = 72,
    random: int = 256,
    seed: int = 0,
    scale: float = 1.0,
    out_format: str | Format | None = None,
) -> int:
    """Write a, b, bias, accumulator and output `.hex`, a line per dot product, and return how many there are."""
    a, b = operand_format(a_format), operand_format(b_format)
    multiplier, out = multiplier_for(a, b), None if out_format is None else operand_format(out_format)
    if length < 1 or random < 0:
        raise ValueError(f"length must be at least 1 and random at least 0, not {length} and {random}.")
    cases, *codes = cases_for(a, b, unit, length, random, seed)
    a_codes, b_codes = map(torch.from_numpy, codes)
    sums = accumulate(a_codes, b_codes, a, b, unit)
    accumulators = torch.from_numpy(sums.widened())
    biases = torch.tensor([case.bias for case in cases], dtype=torch.float64).to(accumulators.dtype)
    # A NaN has no expected output in a format without one.
    holds_nan = out is None or any(value is not None and math.isnan(value) for value in out.code_values)
    kept = ~accumulators.isnan() | holds_nan
    a_codes, b_codes, biases = (x[kept] for x in (a_codes, b_codes, biases))
    names = [case.name for case, keep in zip(cases, kept, strict=True) if keep]
    outputs = dot(a_codes, b_codes, a, b, unit=unit, bias=biases, a_scale=scale, out_format=out)
    scale_bits = np.float32(scale).view(np.uint32)
    header = (
        f"// {len(names)} vectors of length {length}: {a.name} * {b.name} on {multiplier.name}, {unit}\n"
        f"// output: {out.name if out else 'fp32'}, after a scale of FP32 bits {scale_bits:08x}\n"
    )
    tensors = {"a": (a_codes, a.bits), "b": (b_codes, b.bits), "bias": (biases, 32)}
    tensors["output"] = outputs, out.bits if out else 32
    files = {stem: (own.numpy().view(f"u{own.itemsize}"), bits) for stem, (own, bits) in tensors.items()}
    files["accumulator"] = sums.registers()[kept.numpy()], sums.bits + 2 * bool(sums.step)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for stem, (values, bits) in files.items():
        rows = values.reshape(len(names), -1).tolist()
        lines = (" ".join(f"{word:0{-(-bits // 4)}x}" for word in row) for row in rows)
        text = "".join(f"{line} // {name}\n" for line, name in zip(lines, names, strict=True))
        Path(folder, f"{stem}.hex").write_text(header + text)
    return len(names)
