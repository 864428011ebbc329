"""Settings of the whole process, which only a program may make."""

import os

from .. import allocator

_HUB_TIMEOUT, _DAY_SECONDS = "HF_HUB_ETAG_TIMEOUT", 86_400


def limit_hub_timeout() -> None:
    """Some set a huge timeout to mean none, and the hub's HTTP client then overflows as it connects."""
    if int(os.environ.get(_HUB_TIMEOUT) or 0) > _DAY_SECONDS:
        os.environ[_HUB_TIMEOUT] = str(_DAY_SECONDS)


def prepare_process() -> None:
    """Call it before torch and Hugging Face's libraries are imported, which is when they read these settings."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    limit_hub_timeout()
    allocator.favour_speed()
