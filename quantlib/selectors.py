"""Selectors. Each narrows a site's candidate pairs, and the output error decides among those that remain."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from . import launch, rule
from .formats import get_format
from .plan import Quantization
from .scales import Operand, rounding_error
from .search import Pair

Cost = Callable[[Operand, Quantization], float]


def _static_scale(operand: Operand, how: Quantization) -> float:
    if how.scale is None or get_format(how.format).block:
        raise ValueError(
            f"Scales per {how.granularity} can only be compared by a layer's output: use selector=output_mse."
        )
    return operand.common_scale(how) or 1.0


def _steps(operand: Operand, how: Quantization) -> Tensor:
    """The paper's resolution r at each value of the histogram."""
    scale, values = _static_scale(operand, how), operand.distribution.values
    grid = launch.grid_for(get_format(how.format), values)
    return rule.step_at((values / scale).clamp(grid.low, grid.high), grid, grid.one).double() * scale


def _relative(operand: Operand, mean_square: Tensor) -> float:
    return float(mean_square) / (float(operand.distribution.mean(operand.distribution.values.double().square())) or 1)


def mean_square_step(operand: Operand, how: Quantization) -> float:
    """Four times a bound on the MSE. Zeros have no error, so they count as 0."""
    return _relative(
        operand, operand.distribution.mean(_steps(operand, how).square() * (operand.distribution.values != 0))
    )


def mean_log_step(operand: Operand, how: Quantization) -> float:
    """The criterion in the authors' code, which rewards a fine step at zero."""
    return float(operand.distribution.mean(_steps(operand, how).log2()))


def tensor_error(operand: Operand, how: Quantization) -> float:
    scale = torch.tensor([_static_scale(operand, how)])
    return _relative(operand, rounding_error(operand.distribution, get_format(how.format), scale))


def _each_alone(cost: Cost, pairs: list[Pair], input: Operand, weight: Operand) -> list[Pair]:
    """Keep the two formats of least cost. One that comes with several scales is judged at its first."""
    first: dict[tuple[str, str], Pair] = {}
    for a, b in pairs:
        first.setdefault((a.format, b.format), (a, b))
    if len(first) == 1:
        return pairs
    cached = cache(cost)
    best = min(first, key=lambda formats: cached(input, first[formats][0]) + cached(weight, first[formats][1]))
    return [(a, b) for a, b in pairs if (a.format, b.format) == best]


SELECTORS: dict[str, Callable[[list[Pair], Operand, Operand], list[Pair]]] = {
    "output_mse": lambda pairs, input, weight: pairs,
    "resolution": partial(_each_alone, mean_square_step),
    "log_resolution": partial(_each_alone, mean_log_step),
}
