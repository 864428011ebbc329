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
from .arguments import checked_arguments
from .sweeps import spread_table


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
