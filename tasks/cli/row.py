"""Compute one row of a table, for a launcher's job. The configuration comes on standard input."""

import sys

from omegaconf import DictConfig, OmegaConf

from . import job
from .launching import one_line_errors

if __name__ == "__main__":
    cfg = OmegaConf.create(sys.stdin.buffer.read().decode())
    assert isinstance(cfg, DictConfig)
    with one_line_errors(True):
        job(cfg)
