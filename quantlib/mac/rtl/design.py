"""What to build: a unit, the formats that it takes, and the ports that follow from them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from ...formats import Format
from ...recipes import several
from ..operands import fixed_point, multiplier_for, operand_format
from ..unit import DEFAULT_UNIT, Unit

_MAX_WIDTH = 256


def slot_bits(format: Format) -> int:
    """That each code takes on an operand's bus."""
    return 8 if format.bits <= 8 else 16


def may_underflow(formats: tuple[Format, ...]) -> bool:
    """Whether a product can have bits below FP32's smallest normal."""
    return any(2 * math.log2(fixed_point(format)) < -126 for format in formats)


@dataclass(frozen=True)
class Design:
    """Any two of its integer formats multiply, as do any two of its floats. A port picks each by its place here."""

    formats: tuple[Format, ...]  # or their names
    unit: Unit = DEFAULT_UNIT

    def __post_init__(self) -> None:
        object.__setattr__(self, "formats", tuple(dict.fromkeys(map(operand_format, several(self.formats)))))
        if not self.formats or not isinstance(self.unit, Unit):
            raise ValueError("A design needs at least one format, and a mac.Unit.")
        if self.unit.width > _MAX_WIDTH:
            raise ValueError(f"The generator builds up to {_MAX_WIDTH} multipliers a lane, not {self.unit.width}.")
        for format in self.formats:
            multiplier_for(format, format)
            if format.code_values[0] != 0 or format.bits > 16:
                raise ValueError(f"{format.name} needs at most 16 bits, and zero as code 0, which fills a last cycle.")
        if self.unit.summation == "fixed":  # one register serves every pair
            widest = max(self.unit.bits_for(*pair) for pair in self.pairs)
            object.__setattr__(self, "unit", replace(self.unit, accumulator_bits=widest))

    @cached_property
    def pairs(self) -> list[tuple[Format, Format]]:
        return [(a, b) for a, b in product(self.formats, repeat=2) if a.is_integer == b.is_integer]

    @cached_property
    def floats(self) -> tuple[Format, ...]:
        return tuple(format for format in self.formats if not format.is_integer)

    def products_per_cycle(self, a: Format, b: Format) -> int:
        return self.unit.products_per_cycle(multiplier_for(a, b))

    @cached_property
    def lanes(self) -> list[tuple[Format, ...]]:
        """The formats that each one takes."""
        second = tuple(own for own in self.formats if self.products_per_cycle(own, own) > self.unit.width)
        return [self.formats, second] if second else [self.formats]

    @property
    def has_flags(self) -> bool:
        return self.unit.summation == "fixed" and bool(self.floats)

    @property
    def sum_bits(self) -> int:
        return self.unit.accumulator_bits or 32

    @property
    def ports(self) -> dict[str, int]:
        """The inputs of one cycle's logic, with their widths."""
        bus = max(slot_bits(own) * self.products_per_cycle(own, own) for own in self.formats)
        select = max((len(self.formats) - 1).bit_length(), 1)
        return {"a": bus, "b": bus, "a_format": select, "b_format": select, "total": self.sum_bits + 2 * self.has_flags}

    def result_bits(self, a: Format, b: Format) -> int:
        """How many of the register's low bits hold this pair's result."""
        return self.unit.bits_for(a, b) if a.is_integer else self.ports["total"]
