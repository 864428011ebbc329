"""The torch functions that multiply, each read as one kind of call."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..plan.products import linear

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
    func = linear if func is functional.linear else func
    arguments = dict(zip(names, args, strict=False)) | kwargs

    def run(x: Tensor, weight: Tensor) -> Tensor:
        changed = arguments | {left: x, right: weight}
        positional = [changed.pop(name) for name in names[: len(args)]]
        return func(*positional, **changed)

    x, weight = arguments[left], arguments[right]
    is_matrix = isinstance(weight, Tensor) and weight.ndim > 1 and weight.is_floating_point()
    return Call(kind, x, weight, arguments, run) if is_matrix and is_dense(x) and is_dense(weight) else None


def is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
