"""Each back end's forward pass. No time depends on what a model has learnt, so the weights are random."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn

import quantlib as ql
from quantlib.interception.precision import without_tf32

from .timing import interleaved


def _cnn(name: str) -> tuple[nn.Module, Tensor]:
    return timm.create_model(name), torch.randn(128, 3, 224, 224)


def _bert() -> tuple[nn.Module, Tensor]:
    return transformers.BertModel(transformers.BertConfig()), torch.randint(1000, (128, 128))


# model: (how to build it with some inputs, the most that INT8 may take of FP32's time with VNNI)
_MODELS: dict[str, tuple[Callable[[], tuple[nn.Module, Tensor]], float | None]] = {
    "ResNet-50": (partial(_cnn, "resnet50"), 0.4),
    "BERT-base": (_bert, 0.3),
    "MobileNetV2": (partial(_cnn, "mobilenetv2_100"), None),
    "ViT-B": (partial(_cnn, "vit_base_patch16_224"), None),
}


@torch.no_grad()
@without_tf32()
def run(device: str) -> Iterator[dict[str, Any]]:
    for name, (build, limit) in _MODELS.items():
        model, inputs = build()
        model, inputs = model.eval().to(device), inputs.to(device)
        calibration = ql.calibrate(model, [inputs[:2]])
        int8, fp8 = (ql.select(calibration, recipe) for recipe in ("int8", "e4m3fn"))
        models = {
            "stock": model,
            "tuned FP32": ql.apply(model, replace(int8, sites=())),
            "INT8": ql.apply(model, int8),
            "INT8, simulated": ql.apply(model, int8, backend="simulate"),
            "E4M3FN": ql.apply(model, fp8),
        }
        for size in (1, 8 if device == "cpu" else 128):
            calls = {key: partial(own, inputs[:size]) for key, own in models.items()}
            seconds = interleaved(calls, 4 if size > 1 else 12, device == "cuda")
            stock = seconds.pop("stock")
            ratios = {key: round(own / stock, 2) for key, own in seconds.items()}
            over_tuned = round(seconds["INT8"] / seconds["tuned FP32"], 2)
            row = {"model": name, "batch": size, **ratios, "INT8 over tuned": over_tuned}
            yield row | ({"target with VNNI": limit} if device == "cpu" else {})
