"""Choose an 8-bit number format for each layer of a model.

Names load on first use, so that reading formats and recipes does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import mac as mac
    from .calibration import Calibration as Calibration
    from .calibration import calibrate as calibrate
    from .codecs import decode as decode
    from .codecs import encode as encode
    from .codecs import fake_quantize as fake_quantize
    from .diagnostics import layer_errors as layer_errors
    from .formats import Format as Format
    from .formats import get_format as get_format
    from .onnx import export_onnx as export_onnx
    from .packed import load_quantized as load_quantized
    from .packed import save_quantized as save_quantized
    from .plan import Plan as Plan
    from .recipes import Recipe as Recipe
    from .recipes import get_recipe as get_recipe
    from .rewrite import apply as apply
    from .rewrite import plan_of as plan_of
    from .rewrite import quantize as quantize
    from .selection import select as select

_HOMES = {
    "Calibration": "calibration",
    "calibrate": "calibration",
    "decode": "codecs",
    "encode": "codecs",
    "fake_quantize": "codecs",
    "Format": "formats",
    "get_format": "formats",
    "export_onnx": "onnx",
    "load_quantized": "packed",
    "save_quantized": "packed",
    "Plan": "plan",
    "Recipe": "recipes",
    "get_recipe": "recipes",
    "apply": "rewrite",
    "plan_of": "rewrite",
    "quantize": "rewrite",
    "layer_errors": "diagnostics",
    "select": "selection",
}
__all__ = [*_HOMES, "mac"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'quantlib' has no attribute {name!r}")
    value = (
        getattr(import_module(f".{_HOMES[name]}", __name__), name)
        if name in _HOMES
        else import_module(f".{name}", __name__)
    )
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
