"""Keep CUDA's float32 products in float32. TF32, which cuDNN uses by default, keeps 10 bits of each mantissa."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_SETTINGS: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
# The settings belong to the process, so the last thread to leave restores them.
_lock, _users, _changed = threading.Lock(), list[None](), list[Any]()


@contextmanager
def without_tf32() -> Iterator[None]:
    with _lock:
        _users.append(None)
        _changed.extend(setting for setting in _SETTINGS if setting.fp32_precision == "tf32")
        for setting in _changed:
            setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            while _changed and not _users:
                _changed.pop().fp32_precision = "tf32"
