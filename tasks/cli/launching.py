"""Run a function under Hydra, with one line for each mistake."""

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

from ..errors import first_line
from .arguments import checked_arguments, is_sweep
from .sweeps import run_row_apart, spread_table
from .usage import usage


@contextmanager
def one_line_errors(is_wanted: bool) -> Iterator[None]:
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
    if {"--help", "-h"} & {*sys.argv[1:]}:
        print(usage())
        return
    brief = partial(one_line_errors, os.environ.get("HYDRA_FULL_ERROR") != "1")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra passes errors on
    with brief():
        register()
        sys.argv[1:] = checked_arguments(sys.argv[1:])
        under_hydra = hydra.main("pkg://quantlib_conf", "config")
        if not is_sweep(sys.argv):
            # Hydra adds a line to a job's error, which only helps when there are several jobs.
            under_hydra(brief()(function))()
        elif any(argument.startswith("table=") for argument in sys.argv):
            spread_table(under_hydra(run_row_apart))
        else:
            under_hydra(function)()
