"""Run an exported file in ONNX Runtime, in place of a task's model, for its speed and its score."""

import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import quantlib as ql
from quantlib.calibration.batches import arguments_of
from quantlib.interception.modules import fingerprint

from ..errors import first_line
from ..metrics.scores import judged
from ..store import Result
from ..task import Task
from .outcomes import outcomes_of
from .planning import run_once

_ROUNDS = 7


def example_of(task: Task) -> Any:
    """The arguments with which the task calls its model."""
    calls = []
    with task.model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs or args), with_kwargs=True):
        run_once(task)
    return calls[0]


def float_file(task: Task) -> bytes:
    plan = ql.Plan(recipe={"name": "fp32"}, fingerprint=fingerprint(task.model), sites=())
    with tempfile.TemporaryDirectory() as folder:
        ql.export_onnx(ql.apply(task.model, plan), example_of(task), path := Path(folder, "float.onnx"))
        return path.read_bytes()


def feed_for(session: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, np.ndarray]:
    """A file's inputs are named as the model's keywords, or else come in the order of its arguments."""
    names = [own.name for own in session.get_inputs()]
    tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)] or [kwargs[name] for name in names]
    return {name: x.numpy(force=True) for name, x in zip(names, tensors, strict=True)}


def _session(file: Path | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it takes turns with torch
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


class _StandIn(nn.Module):
    """Returns a session's outputs in the structure that `like` has."""

    def __init__(self, session: Any, like: Any, device: torch.device) -> None:
        super().__init__()
        self._session, self._device = session, device
        self._leaves, self._structure = tree_flatten(like)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        feed = feed_for(self._session, args, kwargs)
        for own in self._session.get_inputs():
            if any(isinstance(a, int) and a != b for a, b in zip(own.shape, feed[own.name].shape, strict=True)):
                raise ValueError(f"it takes {own.name} only in the shape {own.shape}, and the samples vary")
        outputs = (torch.from_numpy(x).to(self._device) for x in self._session.run(None, feed))
        return tree_unflatten([next(outputs) if isinstance(x, Tensor) else x for x in self._leaves], self._structure)


def _speed_up(session: Any, reference: Any, feed: dict[str, np.ndarray]) -> float:
    calls = [partial(own.run, None, feed) for own in (session, reference)]
    own, theirs = np.min([[timeit.timeit(call, number=1) for call in calls] for _ in range(_ROUNDS)], 0)
    return theirs / own


@torch.no_grad()
def trial(task: Task, path: Path, float_onnx: bytes, result: Result) -> str:
    session, (args, kwargs) = _session(path), arguments_of(example_of(task))
    speed_up = _speed_up(session, _session(float_onnx), feed := feed_for(session, args, kwargs))
    text = (
        f"{path.stat().st_size / 1e6:.3g} MB against FP32's {len(float_onnx) / 1e6:.3g}. ONNX Runtime runs it "
        f"{speed_up:.2f}x as fast as FP32 on this CPU, in batches of {len(next(iter(feed.values())))}"
    )
    try:
        outcomes = outcomes_of(task, [_StandIn(session, task.model(*args, **kwargs), task.device)])[1]
    except ValueError as error:
        return f"{text}. It has no score of its own: {first_line(error)}."
    scores = task.score(outcomes, np.ones((1, len(outcomes)), int))
    shown = dict.fromkeys([judged(result), "kl" if "kl" in scores else "output_error"])
    found = (f"{name} {scores[name][0]:.4g} (simulated: {result['scores'][name]['value']:.4g})" for name in shown)
    return f"{text}, with {' and '.join(found)}."
