import os
from contextlib import suppress

import pytest
import torch
from torch import nn

from quantlib_tasks.models.weights import read_weights


@pytest.fixture
def save(tmp_path):
    def to_old_format(value):
        torch.save(value, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
        return tmp_path / "old.pth"

    return to_old_format


def test_it_reads_what_torch_wrote(save):
    whole = torch.randn(4, 6)
    weights = nn.BatchNorm1d(3).state_dict() | {"turned": whole.T[1:], "parameter": nn.Parameter(whole)}
    weights |= {str(dtype): (3 * whole).to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.int8, torch.bool)}
    torch.testing.assert_close(read_weights(save({"state_dict": weights, "epoch": 3})), dict(weights), rtol=0, atol=0)


def test_nothing_in_the_file_runs(save, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert list(read_weights(save({"state_dict": {"x": torch.ones(1)}, "log": Trap()}))) == ["x"]
    assert not (tmp_path / "ran").exists()


def test_a_whole_model_is_refused(save):
    with pytest.raises(ValueError, match=r"state.dict"):
        read_weights(save(nn.Linear(2, 2)))


def test_a_file_cut_anywhere_is_refused(save):
    content = (path := save(nn.Linear(2, 2).state_dict())).read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with suppress(ValueError):
            pytest.fail(f"{length} bytes gave {read_weights(path)}")
