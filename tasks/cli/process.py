"""Settings of the whole process, which only a program may make."""

import ctypes
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_HUB_TIMEOUT, _DAY_SECONDS = "HF_HUB_ETAG_TIMEOUT", 86_400


def tune_allocator() -> None:
    """Reuse freed memory, and take huge pages for new memory: faulting in each fresh activation can double a pass."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def limit_hub_timeout() -> None:
    """Some set a huge timeout to mean none, and the hub's HTTP client then overflows as it connects."""
    if int(os.environ.get(_HUB_TIMEOUT) or 0) > _DAY_SECONDS:
        os.environ[_HUB_TIMEOUT] = str(_DAY_SECONDS)


def prepare_process() -> None:
    """Call it before torch and Hugging Face's libraries are imported, which is when they read these settings."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    limit_hub_timeout()
    tune_allocator()
