"""Choose a number format for each layer of a model, and measure what it costs.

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
    from .evaluation.layers import layer_errors as layer_errors
    from .evaluation.sensitivities import sensitivity as sensitivity
    from .export.compressed_tensors import export_compressed_tensors as export_compressed_tensors
    from .export.onnx import export_onnx as export_onnx
    from .export.packed import load_quantized as load_quantized
    from .export.packed import save_quantized as save_quantized
    from .formats import Format as Format
    from .formats import get_format as get_format
    from .pipeline import compare as compare
    from .pipeline import quantize as quantize
    from .pipeline import select as select
    from .plan import Plan as Plan
    from .recipes import Recipe as Recipe
    from .recipes import get_recipe as get_recipe
    from .runtime import apply as apply
    from .runtime import plan_of as plan_of

_HOMES = {
    "Calibration": "calibration",
    "calibrate": "calibration",
    "decode": "codecs",
    "encode": "codecs",
    "fake_quantize": "codecs",
    "layer_errors": "evaluation.layers",
    "sensitivity": "evaluation.sensitivities",
    "export_compressed_tensors": "export.compressed_tensors",
    "export_onnx": "export.onnx",
    "load_quantized": "export.packed",
    "save_quantized": "export.packed",
    "Format": "formats",
    "get_format": "formats",
    "compare": "pipeline",
    "quantize": "pipeline",
    "Plan": "plan",
    "Recipe": "recipes",
    "get_recipe": "recipes",
    "apply": "runtime",
    "plan_of": "runtime",
    "select": "pipeline",
}
__all__ = [*_HOMES, "mac"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'quantlib' has no attribute {name!r}")
    module = import_module(f".{_HOMES.get(name, name)}", __name__)
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
