"""Hand freed memory back to the system."""

import ctypes
import sys


def release_freed() -> None:
    """glibc keeps what was freed for the thread that allocated it, and transformers loads weights in other threads."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
