"""Import the large libraries without the garbage collector, whose walks through them take two seconds of a run."""

import gc
import sys
from importlib import import_module
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    if name in sys.modules or not gc.isenabled():
        return import_module(name)
    gc.collect()  # whatever is frozen below stays for good
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
