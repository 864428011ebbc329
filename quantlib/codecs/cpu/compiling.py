"""How every Numba loop in quantlib is compiled, and how many threads it may use."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import torch

MIN_PARALLEL_SIZE = 1 << 15
_FIRST_PROCESS = os.getpid()
_pool_lock, _thread = threading.Lock(), threading.local()


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Numba's njit, cached on disk where some folder can be written to."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # Numba found no such folder
            return numba.njit(**options)(function)

    return compile_lazily


@contextmanager
def threads_for(size: int) -> Iterator[int]:
    """The number of threads for a loop over `size` elements: torch's, where the pool is worth using and free.

    OpenMP is unusable in a forked child, and Numba's workqueue layer aborts if two threads enter it at once.
    """
    threads = torch.get_num_threads()
    if size < MIN_PARALLEL_SIZE or threads == 1 or os.getpid() != _FIRST_PROCESS or not _pool_lock.acquire(False):
        yield 1
        return
    try:
        if getattr(_thread, "threads", None) != threads:
            # Numba shares torch's OpenMP pool: it must ask for as many threads, and resets the count when it starts.
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            torch.set_num_threads(threads)
            _thread.threads = threads
        yield threads
    finally:
        _pool_lock.release()
