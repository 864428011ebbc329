"""What glibc does with the memory that is freed, which only a program may decide."""

import ctypes
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def _set(settings: dict[int, int]) -> None:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for setting, value in settings.items():
            mallopt(setting, value)


def favour_speed() -> None:
    """Reuse freed memory, and take huge pages for new memory: faulting in each fresh activation can double a pass."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    _set({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 1 << 30})


def favour_memory() -> None:
    """Give each large tensor back as it is freed. The gaps that they leave would add gigabytes to a large model."""
    _set({_M_MMAP_MAX: 1 << 16, _M_MMAP_THRESHOLD: 1 << 22, _M_TRIM_THRESHOLD: 1 << 26})
