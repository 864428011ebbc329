"""Rounding by a search among a format's values, for the formats whose spacing follows no rule."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..formats import Format
from .constants import lasting_tensor


class Table(NamedTuple):
    values: Tensor  # finite and ascending
    codes: Tensor  # of each of those
    limits: Tensor  # the largest number that rounds to each value but the last


@cache
def table_of(format: Format, dtype: torch.dtype, device: torch.device) -> Table:
    values = np.array(format.finite_values, np.float32).astype(np.float64)
    first_codes = {value: code for code, value in reversed(list(enumerate(format.code_values)))}
    codes = np.array([first_codes[value] for value in format.finite_values], np.int32)
    middles = (values[:-1] + values[1:]) / 2
    ties_go_up = middles > 0 if format.ties_away else codes[1:] % 2 < codes[:-1] % 2
    limits = middles.copy() if dtype == torch.float64 else middles.astype(np.float32)
    rounds_up = (limits > middles) | ((limits == middles) & ties_go_up)
    limits[rounds_up] = np.nextafter(limits[rounds_up], -np.inf)
    return Table(*(lasting_tensor(array, device) for array in (values.astype(limits.dtype), codes, limits)))


def positions(x: Tensor, table: Table) -> Tensor:
    """Where the value nearest to each element is."""
    return torch.bucketize(x.contiguous(), table.limits, out_int32=True)


def nearest(x: Tensor, format: Format) -> Tensor:
    table = table_of(format, x.dtype, x.device)
    return x.where(x.isnan(), table.values[positions(x, table)])


def neighbours(x: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The two values around each element, or the two at the nearer end."""
    values = table_of(format, x.dtype, x.device).values
    upper = torch.bucketize(x.contiguous(), values).clamp(1, len(values) - 1)
    return values[upper - 1], values[upper]
