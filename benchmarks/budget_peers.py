"""Other tools' plans within a number of stored bits a weight. Each returns its model, and the bits that it came to."""

import copy
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from quantlib.files import write_text

from .compressing import MODEL, with_llm_compressor

Quantized = tuple[nn.Module, float]
_GROUP, _SCALE_BITS = 64, 16  # 128, the usual group, does not divide SmolLM2's rows
_SCHEME_WINDOWS = 8
_LIGHT_TUNING = {"iters": 50, "lr": 5e-3}  # auto-round-light's


def _mean_bits(widths: dict[Tensor, float]) -> float:
    return sum(weight.numel() * bits for weight, bits in widths.items()) / sum(weight.numel() for weight in widths)


def _layers(model: nn.Module) -> dict[str, Any]:
    return {name: own for name, own in model.named_modules() if isinstance(own, nn.Linear) and name != "lm_head"}


def llm_compressor(model: nn.Module, batches: list[Tensor], bits: float, folder: Path) -> Quantized:
    from compressed_tensors import ModelCompressor

    scheme = {4.25: "W4A16", 4.5: "NVFP4"}[bits]
    with_llm_compressor(scheme, torch.stack(batches))(model)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)  # NVFP4 comes back as bfloat16
    return model.float(), bits


def auto_round(model: nn.Module, batches: list[Tensor], bits: float, folder: Path) -> Quantized:
    """AutoScheme, then its tuning. It counts zero points that symmetric weights do not need, so they are left out."""
    from auto_round import AutoRound, AutoScheme
    from auto_round.schemes import QuantizationScheme

    mean = bits - _SCALE_BITS / _GROUP
    options = [QuantizationScheme(bits=round(mean) + more, group_size=_GROUP, sym=True) for more in (-1, 0, 1)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    # It reads text, and drops a sample that comes out shorter than the window.
    write_text(path := folder / "texts.json", json.dumps([2 * tokenizer.decode(batch[0]) for batch in batches]))
    data = {"dataset": str(path), "seqlen": batches[0].numel(), "batch_size": 1}
    scheme = AutoScheme(
        mean, options, ignore_scale_zp_bits=True, nsamples=_SCHEME_WINDOWS, low_cpu_mem_usage=False, **data
    )
    on_cpu = {"device_map": "cpu", "amp": False, "low_cpu_mem_usage": False, "enable_torch_compile": False}
    with torch.enable_grad():
        tuner = AutoRound(model, tokenizer, scheme, nsamples=len(batches), **_LIGHT_TUNING, **data, **on_cpu)
        model, layers = tuner.quantize()
    widths = {own.weight: layers[name]["bits"] + _SCALE_BITS / _GROUP for name, own in _layers(model).items()}
    return model.float(), _mean_bits(widths)


def modelopt(model: nn.Module, batches: list[Tensor], bits: float, folder: Path) -> Quantized:
    """`auto_quantize` among INT4 with AWQ, INT8 and no quantization, all weight-only."""
    import modelopt.torch.quantization as mtq

    int4 = copy.deepcopy(mtq.INT4_AWQ_CFG) | {"effective_bits": 4 + _SCALE_BITS / _GROUP}
    int4["quant_cfg"][1]["cfg"]["block_sizes"][-1] = _GROUP
    # It counts the head, at 16 bits.
    with_head = _mean_bits({layer.weight: bits for layer in _layers(model).values()} | {model.lm_head.weight: 16})
    with torch.enable_grad():
        model, _ = mtq.auto_quantize(
            model,
            {"effective_bits": with_head + 1e-4},
            [int4, mtq.INT8_WEIGHT_ONLY_CFG],
            batches,
            forward_step=lambda model, batch: model(batch, labels=batch, use_cache=False),
            loss_func=lambda output, batch: output.loss,
            disabled_layers="*lm_head*",
            checkpoint=str(folder / "modelopt-scores"),
        )

    def width(layer: Any) -> float:
        own = layer.weight_quantizer
        scales = _SCALE_BITS / (_GROUP if own.block_sizes else layer.in_features)
        return own.num_bits + scales if own.is_enabled else 16

    return model, _mean_bits({layer.weight: width(layer) for layer in _layers(model).values()})


def mct(model: nn.Module, batches: list[Tensor], bits: float, folder: Path) -> Quantized:
    """Its mixed-precision PTQ on its default platform: 2, 4 or 8 bits a layer. Its scales are not counted."""
    import model_compression_toolkit as mct

    weights = sum(own.weight.numel() for own in model.modules() if isinstance(own, nn.Conv2d | nn.Linear))
    config = mct.core.CoreConfig(mixed_precision_config=mct.core.MixedPrecisionQuantizationConfig())
    limit = mct.core.ResourceUtilization(weights_memory=math.floor(weights * bits / 8))
    with torch.enable_grad():
        model, found = mct.ptq.pytorch_post_training_quantization(model, lambda: ([x] for x in batches), limit, config)
    return model.eval(), 8 * found.final_resource_utilization.weights_memory / weights


PEERS: dict[str, Callable[[nn.Module, list[Tensor], float, Path], Quantized]] = {
    "llm-compressor": llm_compressor,
    "auto-round": auto_round,
    "ModelOpt": modelopt,
    "MCT": mct,
}
