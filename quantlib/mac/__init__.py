"""A bit-accurate model of the paper's multiply-accumulate unit, to verify RTL against."""

from .costs import cost
from .datapath import dot, matmul
from .operands import multiplier_for
from .unit import Unit

__all__ = ["Unit", "cost", "dot", "matmul", "multiplier_for"]
