"""Pick one option for each layer, for the least damage within a number of bits."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

_STEPS = 1 << 14  # into which the bits that there are to share out are cut


class Priced(Protocol):
    @property
    def bits(self) -> int: ...

    @property
    def damage(self) -> float: ...


def least_bits(menus: Sequence[Sequence[Priced]]) -> int:
    return sum(min(option.bits for option in menu) for menu in menus)


def allocate[T: Priced](menus: Sequence[Sequence[T]], bits: float) -> list[T]:
    """The multiple-choice knapsack, by dynamic programming. Costs are rounded up, so the budget always holds."""
    step = max((bits - least_bits(menus)) / _STEPS, 1.0)
    room = int((bits - least_bits(menus)) / step)
    assert room >= 0
    # The least damage so far within each number of steps, and the option of each layer that gave it.
    least, choices = np.zeros(room + 1), []
    for menu in menus:
        costs = np.ceil((np.array([option.bits for option in menu]) - least_bits([menu])) / step).astype(int)
        totals = np.full((len(menu), room + 1), np.inf)
        for total, option, cost in zip(totals, menu, costs, strict=True):
            total[cost:] = least[: max(room + 1 - cost, 0)] + option.damage
        least = totals.min(0)
        choices.append((totals.argmin(0).astype(np.int16), costs))
    chosen = []
    for menu, (best, costs) in zip(reversed(menus), reversed(choices), strict=True):
        chosen.append(menu[best[room]])
        room -= costs[best[room]]
    return chosen[::-1]
