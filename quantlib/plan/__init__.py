"""What a plan says, how it is stored, and the arithmetic that it stands for."""

from .quantization import Quantization
from .schema import Plan
from .sites import Address, Option, Site
from .weights import QuantizedWeight

__all__ = ["Address", "Option", "Plan", "Quantization", "QuantizedWeight", "Site"]
