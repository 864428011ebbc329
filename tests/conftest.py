import gc
import os

# The tensors here are small, and on a busy machine idle threads spin for longer than the work takes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # a huge one overflows in the hub's HTTP client

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))  # read when Triton is imported


def pytest_collection_finish():
    gc.freeze()  # the runner collects garbage often, and need not look through the libraries each time


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the user's data, weights or fine-tuned checkpoints unless it asks for them."""
    monkeypatch.delenv("QUANTLIB_DATA", raising=False)
    monkeypatch.delenv("QUANTLIB_WEIGHTS", raising=False)
    monkeypatch.setenv("QUANTLIB_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
