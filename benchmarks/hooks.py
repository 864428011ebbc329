"""The paper's protocol as one would write it without quantlib: module hooks around the fastest peer's cast."""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

import quantlib as ql
from quantlib.recipes import RECIPES

from .peers import Cast, checked_casts
from .timing import interleaved

Choice = dict[str, tuple[str, str]]  # layer: its input's and its weight's format
FORMATS = [format.name for format in RECIPES["all_mixed"].candidates]


@cache
def fastest_cast(name: str, device: str) -> Cast:
    x, scale = torch.randn(1 << (20 if device == "cpu" else 24), device=device), torch.tensor(0.25, device=device)
    casts = checked_casts(name, x, scale)
    seconds = interleaved({peer: partial(cast, x, scale) for peer, cast in casts.items()}, 5, x.is_cuda)
    best = casts[min(seconds, key=seconds.__getitem__)]
    for size in (999, 9999):  # two more sizes make a compiled cast accept any
        best(x[:size].clone(), scale)
    return best


def cast(x: Tensor, name: str, peak: Tensor) -> Tensor:
    scale = peak / ql.get_format(name).target
    return fastest_cast(name, x.device.type)(x.detach().reshape(-1), scale).view(x.shape)


def layers_of(model: nn.Module) -> dict[str, Any]:
    kinds = ("Linear", "Conv2d", "ConvTranspose2d", "Conv1D")
    return {name: module for name, module in model.named_modules() if type(module).__name__ in kinds}


def watch(model: nn.Module, run: Callable[[nn.Module], Any], hook: Callable[[str, Any, Tensor, Tensor], None]) -> None:
    def call(name: str, layer: nn.Module, args: Any, output: Tensor) -> None:
        hook(name, layer, args[0], output)

    handles = [layer.register_forward_hook(partial(call, name)) for name, layer in layers_of(model).items()]
    run(model)
    for handle in handles:
        handle.remove()


def input_peaks(model: nn.Module, run: Callable[[nn.Module], Any]) -> dict[str, Tensor]:
    peaks: dict[str, Tensor] = defaultdict(lambda: torch.tensor(0.0))
    watch(model, run, lambda name, layer, x, y: peaks.update({name: x.abs().max().maximum(peaks[name])}))
    return peaks


def _mean_square_step(x: Tensor, name: str, peak: Tensor) -> float:
    format = ql.get_format(name)
    scale = peak / format.max
    steps = ((x.abs() / scale).log2().floor() - format.mantissa_bits).exp2().clamp(min=format.min_step) * scale
    return float((steps * (x != 0)).square().sum())


def choose(model: nn.Module, run: Callable[[nn.Module], Any], peaks: dict[str, Tensor]) -> dict[str, Choice]:
    """Table 2's six recipes. One pass scores all 25 pairs for the three that search, and the steps for the fourth."""
    errors: dict[tuple[str, ...], float] = defaultdict(float)
    floats, layers = [format.name for format in RECIPES["mixed_fp8"].candidates], layers_of(model)
    weights = {(name, f): cast(m.weight, f, m.weight.abs().max()) for name, m in layers.items() for f in FORMATS}

    def score(name: str, layer: Any, x: Tensor, y: Tensor) -> None:
        multiply = getattr(layer, "_conv_forward", nn.functional.linear)
        for a in FORMATS:
            rounded = cast(x, a, peaks[name])
            errors[name, a] += _mean_square_step(x, a, peaks[name]) if a in floats else 0
            for b in FORMATS:
                errors[name, a, b] += float(multiply(rounded, weights[name, b], layer.bias).sub_(y).norm()) ** 2

    def best(pairs: list[tuple[str, str]]) -> Choice:
        return {name: min(pairs, key=lambda pair: errors[name, *pair]) for name in peaks}

    def finest(name: str) -> tuple[str, str]:
        weight = layers[name].weight
        by_weight = min(floats, key=lambda f: _mean_square_step(weight, f, weight.abs().max()))
        return min(floats, key=lambda f: errors[name, f]), by_weight

    watch(model, run, score)
    return {
        "int8": dict.fromkeys(peaks, ("int8", "int8")),
        "nia": dict.fromkeys(peaks, ("e4m3fn", "e4m3fn")),
        "mixed_fp8": best(list(product(floats, floats))),
        "mixed_fp8_r": {name: finest(name) for name in peaks},
        "all_mixed": best(list(product(FORMATS, FORMATS))),
        "limited_mix": best([*product(floats, floats), ("int8", "int8")]),
    }


def quantized(model: nn.Module, peaks: dict[str, Tensor], choice: Choice) -> nn.Module:
    """Weights are rounded once."""
    model = copy.deepcopy(model)
    for name, (a, b) in choice.items():
        layer: Any = model.get_submodule(name)
        layer.weight = nn.Parameter(cast(layer.weight, b, layer.weight.abs().max()), requires_grad=False)
        layer.register_forward_pre_hook(lambda _, args, a=a, peak=peaks[name]: cast(args[0], a, peak))
    return model


def with_modelopt(model: nn.Module, run: Callable[[nn.Module], Any], name: str) -> nn.Module:
    """ModelOpt's default for INT8 or E4M3FN, with its weights folded."""
    import modelopt.torch.quantization as mtq

    config = {"int8": mtq.INT8_DEFAULT_CFG, "e4m3fn": mtq.FP8_DEFAULT_CFG}[name]
    mtq.fold_weight(model := mtq.quantize(copy.deepcopy(model), config, run))
    return model
