"""Spread a table over a Hydra launcher's jobs, a row each, and put it together from the store afterwards."""

import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec

from omegaconf import DictConfig, OmegaConf

from ..errors import first_line, missing_extra
from ..settings import compose

_PLUGINS = {"ray": "hydra_ray_launcher", "submitit": "hydra_submitit_launcher", "slurm": "hydra_submitit_launcher"}


def spread_table(sweep: Callable[[], None]) -> None:
    """`sweep` is `run_row_apart` under Hydra."""
    from . import commands

    _check_launcher(sys.argv[1:])
    cfg = compose([word for word in sys.argv[1:] if _is_setting(word)])
    rows = commands.checked_rows(cfg)
    table_position = next(position for position, word in enumerate(sys.argv) if word.startswith("table="))
    sys.argv.insert(table_position + 1, f"row=range({max(len(rows), 1)})")
    try:
        sweep()
    except Exception as error:  # a lost machine: the table shows the rows that have finished
        print(f"A job failed: {first_line(error)}", file=sys.stderr)
    commands.table(cfg, compute=False)


def run_row_apart(cfg: DictConfig) -> None:
    """In a process of its own, since a launcher stops waiting for all the others once one of its workers is killed."""
    command = [sys.executable, "-P", "-m", "quantlib_tasks.cli.row"]
    subprocess.run(command, input=OmegaConf.to_yaml(cfg).encode(), check=False)


def _is_setting(word: str) -> bool:
    return "=" in word and not word.lstrip("+~").startswith(("-", "hydra"))


def _check_launcher(arguments: list[str]) -> None:
    for argument in arguments:
        key, _, launcher = argument.partition("=")
        plugin = _PLUGINS.get(launcher.partition("_")[0]) if key == "hydra/launcher" else None
        if plugin and not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{plugin}")):
            raise missing_extra(argument, "cluster")
