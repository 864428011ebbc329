"""What the paper leaves open about the unit: how products are summed, into how many bits, and what overflow does."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from ..errors import unknown
from ..formats import Format
from .operands import FP11, Multiplier, fixed_point

Order = Literal["pairwise", "halving", "sequential"]
Summation = Literal["tree", "aligned", "fixed"]
# Up to here an integer tree's sum fits 32 bits, so only the accumulator can overflow.
_MAX_WIDTH = 4096
_SIGN_AND_EXPONENT_BITS = 9
_HEADROOM_BITS = 16


@dataclass(frozen=True)
class Unit:
    """Each lane multiplies `width` pairs a cycle. docs/mac.md defines each `summation` of floats to the bit.

    Of four products, a tree in "pairwise" `order` takes (0 + 1) + (2 + 3), "halving" (0 + 2) + (1 + 3), and
    "sequential" ((0 + 1) + 2) + 3. On overflow integers wrap and floats become ±Inf; with `saturate`, both stop.
    """

    width: int = 16
    order: Order = "pairwise"
    saturate: bool = False
    summation: Summation = "tree"
    accumulator_bits: int | None = None  # 32, or for a fixed-point sum of floats enough for 65,536 products
    window: int | None = None  # bits kept of each aligned term; by default two more than the accumulator's precision
    fp11_lanes: int = 2  # with 1, FP8 runs at FP16's rate

    def __post_init__(self) -> None:
        for name, choices in (("order", Order), ("summation", Summation)):
            if getattr(self, name) not in get_args(choices):
                raise unknown(name, getattr(self, name), get_args(choices))
        widest = 1024 if self.summation == "fixed" else 32
        ranges = {"width": (1, _MAX_WIDTH), "accumulator_bits": (12, widest), "window": (4, 31), "fp11_lanes": (1, 2)}
        for name, (least, most) in ranges.items():
            value = getattr(self, name)
            if value is not getattr(Unit, name) and (type(value) is not int or not least <= value <= most):
                raise ValueError(f"The unit's {name} must be an integer from {least} to {most}, not {value!r}.")
        if not isinstance(self.saturate, bool):
            raise ValueError(f"saturate must be True or False, not {self.saturate!r}.")
        if self.window and self.summation != "aligned":
            raise ValueError("window needs summation=aligned.")
        if self.order != Unit.order and self.summation != "tree":
            raise ValueError(f"order needs summation=tree: a sum that is {self.summation} is the same in any order.")
        if self.saturate and self.summation == "fixed":
            raise ValueError("A fixed-point accumulator wraps. Leave out saturate, and give it enough bits.")

    @property
    def label(self) -> str:
        """Equal for units that behave alike."""
        bits = self.accumulator_bits or (None if self.summation == "fixed" else 32)
        kind = {"tree": f"{self.order} tree", "aligned": f"aligned in {self.window_bits}", "fixed": "fixed point"}
        extras = {f"{bits}-bit accumulator": bits, "saturating": self.saturate, "one FP8 lane": self.fp11_lanes == 1}
        return ", ".join([f"{self.width} wide", kind[self.summation], *(own for own, holds in extras.items() if holds)])

    @property
    def mantissa_bits(self) -> int:
        """Of a float accumulator, which has FP32's sign and exponent."""
        return (self.accumulator_bits or 32) - _SIGN_AND_EXPONENT_BITS

    @property
    def window_bits(self) -> int:
        return self.window or self.mantissa_bits + 3

    def bits_for(self, a: Format, b: Format) -> int:
        """Of the accumulator."""
        if a.is_integer or self.summation != "fixed":
            return min(self.accumulator_bits or 32, 32)
        return self.accumulator_bits or self.product_bits(a, b) + _HEADROOM_BITS

    @staticmethod
    def product_bits(a: Format, b: Format) -> int:
        """In fixed point, with its sign."""
        return 1 + math.prod(int(max(own.max, -own.min) / fixed_point(own)) for own in (a, b)).bit_length()

    def products_per_cycle(self, multiplier: Multiplier) -> int:
        return (self.fp11_lanes if multiplier == FP11 else multiplier.lanes) * self.width

    def cycles(self, multiplier: Multiplier, length: int) -> int:
        """For one dot product. Two never share a cycle, since there is one accumulator."""
        return -(-length // self.products_per_cycle(multiplier))

    def tree(self, lanes: int) -> list[tuple[int, int]]:
        """A cycle's additions in order, as (position that takes the sum, later position added to it)."""
        gaps = [1 << level for level in range((self.width - 1).bit_length())]
        tree = {
            "pairwise": [(i, i + gap) for gap in gaps for i in range(0, self.width - gap, 2 * gap)],
            "halving": [(i, i + gap) for gap in gaps[::-1] for i in range(min(gap, self.width - gap))],
            "sequential": [(0, i) for i in range(1, self.width)],
        }[self.order]
        starts = range(0, lanes * self.width, self.width)
        return [(start + i, start + j) for start in starts for i, j in tree] + [(0, start) for start in starts[1:]]


DEFAULT_UNIT = Unit()
