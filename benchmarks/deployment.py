"""Our ONNX file beside that of ONNX Runtime's own quantizer, from the same float graph and calibration samples."""

import logging
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnxruntime import quantization as peer
from torch import Tensor

import quantlib as ql
from quantlib_tasks.engine.onnx_runtime import feed_for

from .timing import interleaved
from .workloads import calibration_batches, task_for

_MODELS = ("resnet18", "resnet50", "mobilenetv2", "distilbert")
_SCORED = 400


class _Reader(peer.CalibrationDataReader):
    def __init__(self, feeds: list[dict[str, Any]]) -> None:
        self._feeds, self._left = feeds, iter(feeds)

    def __len__(self) -> int:
        return len(self._feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._left = iter(self._feeds[start_index:end_index])

    def get_next(self) -> dict[str, Any] | None:
        return next(self._left, None)


def _session(path: Path, is_exact: bool = False) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the sessions take turns
    options.add_session_config_entry("session.x64quantprecision", str(int(is_exact)))
    return onnxruntime.InferenceSession(path, options)


def _feed(session: Any, batch: Any) -> dict[str, Any]:
    return feed_for(session, *(((batch,), {}) if isinstance(batch, Tensor) else ((), dict(batch))))


def _peer_files(source: Path, batches: list[Any], is_text: bool) -> Iterator[Path]:
    peer.quant_pre_process(source, prepared := source.with_stem("prepared"), skip_symbolic_shape=True)
    feeds = [*map(partial(_feed, _session(prepared)), batches)]
    options: dict[str, Any] = {"per_channel": True, "op_types_to_quantize": ["MatMul", "Gemm"] if is_text else None}
    extra = {"MatMulConstBOnly": True}
    if is_text:
        peer.quantize_dynamic(prepared, path := source.with_stem("dynamic"), extra_options=extra, **options)
        yield path
    # Its histograms need batches of one shape.
    for method in ("MinMax",) if is_text else ("MinMax", "Percentile"):
        options |= {"activation_type": peer.QuantType.QUInt8, "calibrate_method": peer.CalibrationMethod[method]}
        path = source.with_stem(f"static {method}")
        peer.quantize_static(prepared, path, _Reader(feeds), extra_options=extra | {"CalibStridedMinMax": 1}, **options)
        yield path


def _kl(session: Any, batches: list[Any], reference: Tensor) -> float:
    logits = torch.cat([torch.from_numpy(session.run(None, _feed(session, batch))[0]) for batch in batches])
    own, theirs = logits.log_softmax(1), reference.log_softmax(1)
    return float(torch.nn.functional.kl_div(own, theirs, reduction="batchmean", log_target=True))


def run() -> Iterator[dict[str, Any]]:
    logging.disable(logging.WARNING)
    for name in _MODELS:
        task = task_for(name, f"eval.limit={_SCORED}", "calibration.samples=128")
        batches, samples = calibration_batches(task), task.splits.evaluation
        scored = list(task.batches(samples, task.groups(samples)))
        reference = torch.cat([task.predict(task.model, batch) for batch in scored])
        with tempfile.TemporaryDirectory() as folder:
            paths = {recipe: Path(folder, f"{recipe}.onnx") for recipe in ("fp32", "auto")}
            for recipe, path in paths.items():
                ql.export_onnx(ql.quantize(task.model, batches, recipe, target="onnx"), batches[0], path)
            theirs = {path.stem: path for path in _peer_files(paths["fp32"], batches, task.cfg.model.task == "text")}
            kls = {key: _kl(_session(path, is_exact=True), scored, reference) for key, path in theirs.items()}
            sessions = {key: _session(path) for key, path in (paths | theirs).items()}
        row: dict[str, Any] = {"model": name}
        middling = scored[len(scored) // 2]
        one = middling[:1] if isinstance(middling, Tensor) else {key: x[:1] for key, x in middling.items()}
        for size, batch in (("batch 1", one), ("full batch", middling)):
            seconds = interleaved({key: partial(own.run, None, _feed(own, batch)) for key, own in sessions.items()}, 15)
            row[f"over FP32, {size}"] = round(seconds["auto"] / seconds["fp32"], 2)
            row[f"over its fastest, {size}"] = round(seconds["auto"] / min(seconds[key] for key in theirs), 2)
        kl, best = _kl(sessions["auto"], scored, reference), min(kls, key=kls.__getitem__)
        is_fast = all(value <= 1.1 for key, value in row.items() if "fastest" in key)
        yield row | {"our KL": kl, "its least KL": kls[best], "by": best, "met": is_fast and kl <= kls[best] / 2}
