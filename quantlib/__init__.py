"""Choose an 8-bit number format for each layer of a model.

Names load on first use, so that reading formats and recipes does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import mac as mac
    from .codecs import decode as decode
    from .codecs import encode as encode
    from .codecs import fake_quantize as fake_quantize
    from .formats import Format as Format
    from .formats import get_format as get_format

_HOMES = {
    "Format": "formats",
    "get_format": "formats",
    "fake_quantize": "codecs",
    "encode": "codecs",
    "decode": "codecs",
}
__all__ = [*_HOMES, "mac"]  # noqa: PLE0604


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
