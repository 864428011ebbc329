"""Selectors that judge each tensor alone. The default one, `output_mse`, runs the layer instead."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..codecs import portable
from ..plan import Quantization
from .scale_rules import Operand, rounding_error

Selector = Callable[[Operand, Quantization], float]
SELECTORS: dict[str, Selector] = {}


def selector(cost: Selector) -> Selector:
    """Make a function a choice for `selector`, under its own name. The pair whose two costs add up to least wins."""
    SELECTORS[cost.__name__] = cost
    return cost


def _static_scale(operand: Operand, how: Quantization) -> float:
    if how.scale is None or isinstance(how.zero_point, Tensor):
        raise ValueError(
            f"Such scales per {how.granularity} can only be compared by a layer's output: use selector=output_mse."
        )
    return operand.common_scale(how) or 1.0


def _steps(operand: Operand, how: Quantization) -> Tensor:
    """The paper's resolution r at each value of the histogram."""
    scale = _static_scale(operand, how)
    return portable.steps_at(operand.distribution.values / scale, how.grid).double() * scale


def _relative(operand: Operand, mean_square: Tensor) -> float:
    energy = operand.distribution.mean(operand.distribution.values.double().square())
    return float(mean_square) / (float(energy) or 1)


@selector
def resolution(operand: Operand, how: Quantization) -> float:
    """The mean squared step, which is four times a bound on the MSE. Zeros have no error, so they count as 0."""
    squares = _steps(operand, how).square() * (operand.distribution.values != 0)
    return _relative(operand, operand.distribution.mean(squares))


@selector
def log_resolution(operand: Operand, how: Quantization) -> float:
    """The criterion in the authors' code, which rewards a fine step at zero."""
    return float(operand.distribution.mean(_steps(operand, how).log2()))


def tensor_error(operand: Operand, how: Quantization) -> float:
    """For a site that has no weight, and so no rows to run."""
    scale = torch.tensor([_static_scale(operand, how)])
    return _relative(operand, rounding_error(operand.distribution, how.grid, scale))
