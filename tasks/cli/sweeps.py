"""Spread a table over a Hydra launcher's jobs, a row each, and put it together from the store afterwards."""

import sys
import traceback
from collections.abc import Callable
from importlib.util import find_spec

from ..errors import first_line, missing_extra
from ..settings import compose


def spread_table(sweep: Callable[[], None]) -> None:
    from . import commands

    for argument in sys.argv:
        launcher = argument.removeprefix("hydra/launcher=")
        plugin = (
            "ray" if launcher.startswith("ray") else "submitit" if launcher.startswith(("submitit", "slurm")) else None
        )
        if launcher != argument and plugin and not _has_plugin(f"hydra_{plugin}_launcher"):
            raise missing_extra(f"hydra/launcher={launcher}", "cluster")
    cfg = compose([word for word in sys.argv[1:] if "=" in word and not word.lstrip("+~").startswith(("-", "hydra"))])
    rows = commands.checked_rows(cfg)
    sys.argv.insert(
        1 + next(i for i, word in enumerate(sys.argv) if word.startswith("table=")), f"row=range({max(len(rows), 1)})"
    )
    try:
        sweep()
    except Exception as error:  # a lost worker costs only its row, which the table will show
        print(f"A job failed: {first_line(error)}", file=sys.stderr)
        _wait_for_the_rest(error)
    commands.table(cfg, compute=False)


def _wait_for_the_rest(error: Exception) -> None:
    """Both launchers stop waiting at the first lost job, and keep their handles on the others to themselves."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals["__name__"] if frame.f_code.co_name == "launch" else ""
        if "hydra_ray_launcher" in module and (runs := frame.f_locals.get("runs")):
            sys.modules["ray"].wait(runs, num_returns=len(runs))
        elif "hydra_submitit_launcher" in module:
            for job in frame.f_locals.get("jobs", []):
                job.wait()


def _has_plugin(name: str) -> bool:
    return bool(find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{name}"))
