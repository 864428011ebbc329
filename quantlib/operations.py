"""Every linear layer and convolution as one thing: input rows times a weight matrix, group by group."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .modules import own_forward

_OUTSIDE = -(1 << 56)  # stays negative whatever the other axes add
_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")


def _both_forms(*names: str) -> list[Any]:
    return [getattr(home, name) for name in names for home in (torch, Tensor)]


# function: (kind, its parameters' names, those of the two factors)
SIGNATURES: dict[Any, tuple[str, tuple[str, ...], tuple[str, str]]] = {
    functional.linear: ("linear", _CONVOLUTION[:3], ("input", "weight")),
    **dict.fromkeys([torch.conv1d, torch.conv2d, torch.conv3d], ("conv", _CONVOLUTION, ("input", "weight"))),
    **dict.fromkeys(
        [torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d],
        ("conv_transpose", _TRANSPOSED, ("input", "weight")),
    ),
    **dict.fromkeys(
        [*_both_forms("matmul"), Tensor.__matmul__, torch.linalg.matmul],
        ("product", ("input", "other"), ("input", "other")),
    ),
    **dict.fromkeys(_both_forms("mm", "bmm"), ("product", ("input", "mat2"), ("input", "mat2"))),
    **dict.fromkeys(_both_forms("addmm"), ("product", ("bias", "mat1", "mat2"), ("mat1", "mat2"))),
    **dict.fromkeys(_both_forms("baddbmm"), ("product", ("bias", "batch1", "batch2"), ("batch1", "batch2"))),
}
STANDARD_KINDS: dict[type[nn.Module], str] = {
    nn.Linear: "linear",
    **dict.fromkeys([nn.Conv1d, nn.Conv2d, nn.Conv3d], "conv"),
    **dict.fromkeys([nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d], "conv_transpose"),
}


def standard_kind(module: nn.Module) -> str | None:
    """The kind of a module that is sure to do nothing but torch's own linear layer or convolution."""
    for standard, kind in STANDARD_KINDS.items():
        if isinstance(module, standard) and isinstance(module._parameters.get("weight"), nn.Parameter):
            methods = ("forward", "_conv_forward")
            is_unchanged = all(getattr(type(module), name, None) is getattr(standard, name, None) for name in methods)
            return kind if is_unchanged and own_forward(module) is None else None
    return None


def is_gpt2_linear(module: nn.Module) -> bool:
    """transformers' Conv1D, which is a linear layer whose weight is stored transposed."""
    is_its_class = (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")
    return is_its_class and own_forward(module) is None


class Call(NamedTuple):
    """One multiplication that a model asks for. In a product, `weight` is the right-hand factor."""

    kind: str
    input: Tensor
    weight: Tensor
    arguments: dict[str, Any]
    run: Callable[[Tensor, Tensor], Tensor]  # the same call on other factors

    @property
    def groups(self) -> int:
        return self.arguments.get("groups", 1)

    @property
    def channel_axis(self) -> int:
        """Of the input and of the output, counted from the end since the batch axis is optional."""
        return 1 - self.weight.ndim if self.kind.startswith("conv") else -1

    def as_linear(self) -> "Call":
        return Call("linear", self.input, self.weight.t(), self.arguments, lambda x, weight: self.run(x, weight.t()))

    def mirrored(self) -> "Call":
        """weight @ x as a linear layer on x's columns. Its output is transposed too."""
        return Call("linear", self.weight.mT, self.input, self.arguments, lambda x, weight: self.run(weight, x.mT).mT)

    def macs(self, output: Tensor) -> int:
        if self.kind == "product":
            return output.numel() * self.input.shape[-1]
        return (self.input if self.kind == "conv_transpose" else output).numel() * math.prod(self.weight.shape[1:])


def parse(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    kind, names, (left, right) = SIGNATURES[func]
    arguments = dict(zip(names, args, strict=False)) | kwargs

    def run(x: Tensor, weight: Tensor) -> Tensor:
        changed = arguments | {left: x, right: weight}
        positional = [changed.pop(name) for name in names[: len(args)]]
        return func(*positional, **changed)

    x, weight = arguments[left], arguments[right]
    is_matrix = isinstance(weight, Tensor) and weight.ndim > 1 and weight.is_floating_point()
    return Call(kind, x, weight, arguments, run) if is_matrix else None


def to_matrix(weight: Tensor, kind: str, groups: int) -> Tensor:
    """(groups, outputs per group, taps * inputs per group)."""
    if kind == "conv_transpose":
        return weight.unflatten(0, (groups, -1)).movedim(1, -1).flatten(2)
    return weight.movedim(1, -1).flatten(1).unflatten(0, (groups, -1))


def from_matrix(matrix: Tensor, kind: str, shape: Sequence[int]) -> Tensor:
    if kind == "conv_transpose":
        return matrix.unflatten(2, (*shape[2:], -1)).movedim(-1, 1).flatten(0, 1)
    return matrix.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def by_group(rows: Tensor, groups: int) -> Tensor:
    """(rows, taps, channels) as (groups, rows, taps * channels per group), to go with `to_matrix`."""
    return rows.unflatten(2, (groups, -1)).permute(2, 0, 1, 3).flatten(2)


def multiply_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    """(rows, output channels)."""
    if len(matrix) == 1:
        return rows.flatten(1) @ matrix[0].T
    if matrix.shape[1:] == (1, rows.shape[1]):  # depthwise
        return (rows * matrix[:, 0].T.contiguous()).sum(1)
    # As a channels-last convolution, which is many times faster than a batch of tiny matrix products.
    weight = matrix.flatten(0, 1).unflatten(1, (rows.shape[1], 1, -1)).permute(0, 3, 1, 2)
    return torch.conv2d(rows[:, :, None].permute(0, 3, 1, 2), weight, groups=len(matrix)).flatten(1)


def per_column(per_channel: Tensor, matrix: Tensor) -> Tensor:
    """Spread one value per input channel over a weight matrix's columns."""
    grouped = per_channel.to(matrix.device).view(len(matrix), 1, -1)
    return grouped.repeat(1, 1, matrix.shape[2] // grouped.shape[2])


@lru_cache(maxsize=1024)
def _taps_along(
    kind: str, step: int, inputs: int, outputs: int, size: int, stride: int, padding: int | str, dilation: int
) -> np.ndarray:
    """What one axis, whose neighbours are `step` pixels apart, adds to each (output position, tap)'s pixel."""
    margin = padding if not isinstance(padding, str) else (padding == "same") * dilation * (size - 1) // 2
    at, offsets = np.arange(outputs)[:, None], np.arange(size) * dilation - margin
    index, remainder = (at * stride + offsets, 0) if kind == "conv" else np.divmod(at - offsets, stride)
    return np.where((index < 0) | (index >= inputs) | (remainder > 0), _OUTSIDE, index * step)


def locate_taps(call: Call, output: Tensor, positions: np.ndarray) -> np.ndarray:
    """The pixels that a convolution multiplies at some positions of its output. Padding is negative."""
    rank = call.weight.ndim - 2

    def per_axis(name: str, default: int) -> Sequence[Any]:
        value = call.arguments.get(name, default)
        values = [value] if isinstance(value, int | str) else list(value)
        return values * (rank // len(values))

    sizes = (x.shape[-rank:] for x in (call.input, output, call.weight))
    axes = list(zip(*sizes, per_axis("stride", 1), per_axis("padding", 0), per_axis("dilation", 1), strict=True))
    pixels, step = np.zeros((len(positions), 1), np.int64), 1
    for inputs, outputs, *geometry in reversed(axes):
        positions, at = np.divmod(positions, outputs)
        taps = _taps_along(call.kind, step, inputs, outputs, *geometry)[at]
        pixels, step = (taps[:, :, None] + pixels[:, None]).reshape(len(at), -1), step * inputs
    return pixels + positions[:, None] * step


def attention(
    multiply: Callable[[Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """scaled_dot_product_attention, with its two products done by `multiply`."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = multiply(query, key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    # As in torch, a query that may see nothing gives zeros.
    probabilities = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)
    return multiply(functional.dropout(probabilities, dropout_p).to(value.dtype), value)


def grouped_product(
    multiply: Callable[[Tensor, Tensor], Tensor],
    rows: Tensor,
    experts: Tensor,
    offs: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """grouped_mm, as one product per expert. `offs` says where each expert's rows end."""
    *parts, unused = rows.tensor_split(offs.tolist())
    outputs = [multiply(part, experts[index]) for index, part in enumerate(parts)]
    outputs = outputs if bias is None else [output + own for output, own in zip(outputs, bias, strict=True)]
    return functional.pad(torch.cat(outputs), (0, 0, 0, len(unused))).to(out_dtype or rows.dtype)
