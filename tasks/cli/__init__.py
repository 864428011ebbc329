"""The command line."""

from omegaconf import DictConfig

from .launching import launch
from .process import prepare_process


def job(cfg: DictConfig) -> None:
    """One model and format, a whole table, or one row of a table."""
    prepare_process()  # here, so that a cluster's worker does it too
    from . import commands

    if cfg.get("table"):
        commands.table(cfg)
    else:
        commands.single(cfg)


def main() -> None:
    launch(job)
