from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from quantlib_tasks.engine import evaluation

from ..runner_support import quantlib_run


def change_weights():
    save_file({"0.weight": 2 * load_file("net.safetensors")["0.weight"]}, "other.safetensors")
    Path("other.safetensors").replace("net.safetensors")


CHANGES = {
    "seed": "seed=1",
    "limit": "eval.limit=4",
    "samples": "calibration.samples=3",
    "method": "format.per_channel=true",
    "dtype": "dtype=bfloat16",
    "preprocessing": "model.image.crop=1.0",
    "checkpoint": change_weights,
    "image": lambda: Path("photos/red/0.png").write_bytes(Path("photos/red/1.png").read_bytes()),
    "label": lambda: Path("photos/red/5.png").rename("photos/blue/6.png"),
    "code": lambda: Path("colournet.py").write_text(Path("colournet.py").read_text() + "# changed"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_only_an_unchanged_run_is_served_from_the_store(change, colours, monkeypatch):
    calls, evaluate = [], evaluation.evaluate
    monkeypatch.setattr(evaluation, "evaluate", lambda *args: (calls.append(args), evaluate(*args)))
    for extra in ([], ["workers=0"]):
        quantlib_run(*colours, "format=int8", *extra)
    assert len(calls) == 1
    how = CHANGES[change]
    quantlib_run(*colours, "format=int8", *([how] if isinstance(how, str) else (how(), [])[1]))
    assert len(calls) == 2
