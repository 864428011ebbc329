"""What the paper leaves open about the unit: the add tree's width and order, and what overflow does."""

from dataclasses import dataclass
from typing import Literal, get_args

from ..errors import unknown
from .operands import Multiplier

Order = Literal["pairwise", "halving", "sequential"]
# Up to here an integer tree's sum fits 32 bits, so only the accumulator can overflow.
_MAX_WIDTH = 4096


@dataclass(frozen=True)
class Unit:
    """Each lane multiplies `width` pairs a cycle, and its tree adds the products in `order`.

    Of four products, "pairwise" takes (0 + 1) + (2 + 3), "halving" (0 + 2) + (1 + 3), and "sequential"
    ((0 + 1) + 2) + 3. On overflow INT32 wraps and FP32 becomes ±Inf; with `saturate`, both stop at their limits.
    """

    width: int = 16
    order: Order = "pairwise"
    saturate: bool = False

    def __post_init__(self) -> None:
        if type(self.width) is not int or not 1 <= self.width <= _MAX_WIDTH:
            raise ValueError(f"The tree's width must be an integer from 1 to {_MAX_WIDTH}, not {self.width!r}.")
        if self.order not in get_args(Order):
            raise unknown("order", self.order, get_args(Order))
        if not isinstance(self.saturate, bool):
            raise ValueError(f"saturate must be True or False, not {self.saturate!r}.")

    def products_per_cycle(self, multiplier: Multiplier) -> int:
        return multiplier.lanes * self.width

    def cycles(self, multiplier: Multiplier, length: int) -> int:
        """For one dot product. Two never share a cycle, since there is one accumulator."""
        return -(-length // self.products_per_cycle(multiplier))

    def adders(self, multiplier: Multiplier) -> list[tuple[int, int]]:
        """A cycle's additions in order, as (position that takes the sum, later position added to it)."""
        gaps = [1 << level for level in range((self.width - 1).bit_length())]
        tree = {
            "pairwise": [(i, i + gap) for gap in gaps for i in range(0, self.width - gap, 2 * gap)],
            "halving": [(i, i + gap) for gap in gaps[::-1] for i in range(min(gap, self.width - gap))],
            "sequential": [(0, i) for i in range(1, self.width)],
        }[self.order]
        lanes = range(0, self.products_per_cycle(multiplier), self.width)
        return [(lane + i, lane + j) for lane in lanes for i, j in tree] + [(0, lane) for lane in lanes[1:]]


DEFAULT_UNIT = Unit()
