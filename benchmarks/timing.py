"""Time several calls side by side, so that a noisy machine slows them all alike."""

import math
import time
from collections.abc import Callable, Mapping

import torch

# A call shorter than this is repeated, since one reading would mostly measure noise.
_MIN_READING_SECONDS = 2e-3


def _seconds_per_call(call: Callable[[], object], repeats: int, wait: Callable[[], None]) -> float:
    if repeats > 1:
        call()  # or a short call would pay for whatever its predecessor evicted from the caches
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def interleaved(calls: Mapping[str, Callable[[], object]], rounds: int = 20, on_gpu: bool = False) -> dict[str, float]:
    """Each call's least time in seconds, over rounds that run every call in turn, after one untimed warm-up.

    On a GPU, a reading waits once for all of its repeats, as a model waits once for all of its layers.
    """
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    if rounds < 1:
        raise ValueError(f"rounds must be at least 1, not {rounds}.")
    for call in calls.values():
        call()
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            repeats = max(1, int(_MIN_READING_SECONDS / max(best[name], 1e-7)))
            best[name] = min(best[name], _seconds_per_call(call, repeats, wait))
    return best
