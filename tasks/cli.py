"""The command line."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from quantlib_conf.format import register

from .errors import first_line
from .settings import checked_arguments
from .sweeps import spread_table

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_allocator() -> None:
    """Reuse freed memory, and take huge pages for new memory: faulting in each fresh activation can double a pass."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def job(cfg: DictConfig) -> None:
    """One model and format, a whole table, or one row of a table."""
    # Hugging Face's libraries read these when they are imported, so a cluster's worker sets them too.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    tune_allocator()
    from . import commands

    commands.table(cfg) if cfg.get("table") else commands.single(cfg)


@contextmanager
def _one_line_errors(is_wanted: bool) -> Iterator[None]:
    """What a user can put right takes one line; anything else keeps its traceback."""
    try:
        yield
    except (ValueError, OSError, HydraException, OmegaConfBaseException) as error:
        if not is_wanted:
            raise
        sys.exit(f"error: {first_line(error)}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to resume.")


def launch(function: Callable[[DictConfig], None]) -> None:
    """Run `function` under Hydra."""
    brief = partial(_one_line_errors, os.environ.get("HYDRA_FULL_ERROR") != "1")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra passes errors on
    with brief():
        register()
        sys.argv[1:] = checked_arguments(sys.argv[1:])
        is_sweep = bool({"-m", "--multirun"} & set(sys.argv))
        # Hydra adds a line to a job's error, which only helps when there are several jobs.
        run = hydra.main("pkg://quantlib_conf", "config", version_base="1.3")(
            function if is_sweep else brief()(function)
        )
        if is_sweep and any(argument.startswith("table=") for argument in sys.argv):
            spread_table(run)
        else:
            run()


def main() -> None:
    launch(job)
