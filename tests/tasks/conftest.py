import sys

import pytest

from quantlib_conf.format import register

from .runner_support import colour_project

register()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Work in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "colournet", raising=False)
    return tmp_path


@pytest.fixture
def colours(here):
    return colour_project()


@pytest.fixture
def table(colours):
    # Too little memory for two models, so that each column is stored apart.
    return [*colours, "table=table2", "eval.memory_gb=0"]
