"""A site: one multiplication in a model, and how its two factors are quantized."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import codecs
from .matrices import along, from_matrix, smoothed, to_matrix, unsmoothed
from .packing import StoredCodes
from .quantization import Quantization
from .weights import QuantizedWeight, fitted, round_matrix

# A "product" multiplies two activations, and "unseen" is any use of a parameter that no batch has shown.
KINDS = ("linear", "conv", "conv_transpose", "product", "activation", "unseen")
# At or below this, an input of Softmax is an attention mask's constant, and no value to round.
SOFTMAX_MASK = -1000.0


@dataclass(frozen=True, kw_only=True)
class Address:
    """How to recognise a site while the model runs: by its weight's parameter, or else by its turn in a module."""

    kind: str
    parameter: str | None = None
    rows: tuple[int, int] | None = None
    transposed: bool = False
    is_stacked: bool = False  # the weight is one entry of the parameter, as with a mixture's experts
    caller: str | None = None
    ordinal: int = 0

    def weight_in(self, parameter: Tensor) -> Tensor:
        part = parameter[slice(*self.rows)] if self.rows else parameter
        part = part[0] if self.is_stacked else part
        return part.t() if self.transposed else part


@dataclass(frozen=True, kw_only=True)
class Option:
    """A pair of formats that competed for a site."""

    input: str
    weight: str
    error: float  # by the recipe's selector and loss
    bits: float | None = None  # stored per weight
    is_estimate: bool = False  # a first-order estimate ruled it out, so it was not measured in full


@dataclass(frozen=True, eq=False, kw_only=True)
class Site:
    layer: str
    address: Address
    callers: tuple[str, ...]  # the modules that make the call
    owns_weight: bool  # nothing else reads or writes it, so it can be rounded where it is stored
    macs: float  # multiply-accumulates per sample
    reduction: int  # products in each sum
    groups: int = 1  # of a convolution
    is_depthwise: bool = False  # each output channel reads one input channel of its own
    outputs: int = 0  # rows of the weight matrix; 0 where there is none, or the plan does not say
    # A side that is None stays in float. In a product, `weight` is the right-hand factor.
    input: Quantization | None = None
    weight: Quantization | None = None
    output: Quantization | None = None  # for a runtime that passes it on in integers
    seed: int | None = None  # for stochastic rounding
    offset: Tensor | None = None  # per input channel: subtracted before rounding, and added back after
    smoothing: Tensor | None = None  # per input channel: divides the input and multiplies the weight
    codes: Tensor | StoredCodes | None = None  # of the weight matrix, where they are not the nearest ones
    bias_shift: Tensor | None = None
    options: tuple[Option, ...] = ()  # if there was a choice

    @property
    def weights(self) -> int:
        return self.outputs * self.reduction

    @property
    def is_plain_linear(self) -> bool:
        """Whether it is all of one module's weight, as in nn.Linear."""
        whole = Address(kind="linear", parameter=f"{self.layer}.weight")
        return self.owns_weight and self.address == whole and self.callers == (self.layer,)

    @property
    def stored_bits(self) -> int:
        """Of the quantized weight."""
        return self.weight.stored_bits(self.outputs, self.reduction) if self.weight and self.outputs else 0

    def to(self, device: torch.device) -> "Site":
        """With the vectors that each call needs on `device`."""
        vectors = {name: getattr(self, name) for name in ("offset", "smoothing", "bias_shift")}
        moved = {name: x.to(device) for name, x in vectors.items() if x is not None and x.device != device}
        return replace(self, **moved) if moved else self

    def matrix_in(self, parameter: Tensor) -> Tensor:
        return to_matrix(self.address.weight_in(parameter), self.address.kind, self.groups)

    def set_matrix(self, parameter: Tensor, matrix: Tensor) -> None:
        weight = self.address.weight_in(parameter)
        weight.copy_(from_matrix(matrix, self.address.kind, weight.shape))

    def quantize_weight(self, matrix: Tensor) -> QuantizedWeight:
        """From the float model's weight matrix."""
        assert self.weight is not None
        if self.codes is not None:
            return QuantizedWeight(self.weight, self.codes.to(matrix.device))
        matrix = smoothed(matrix, self.smoothing)
        how = fitted(matrix, self.weight)
        return QuantizedWeight.nearest(matrix if self.seed is None else round_matrix(matrix, how, self.seed), how)

    def effective_matrix(self, matrix: Tensor) -> Tensor:
        """The rounded weight with the smoothing undone, which goes with `round_input`."""
        if self.weight is None:
            return matrix
        if self.codes is None:
            return unsmoothed(round_matrix(smoothed(matrix, self.smoothing), self.weight, self.seed), self.smoothing)
        return unsmoothed(self.quantize_weight(matrix).matrix(matrix.dtype), self.smoothing)

    def codes_in(self, effective: Tensor, known: QuantizedWeight) -> QuantizedWeight | None:
        """The codes that give exactly this matrix of a quantized model, if any do at `known`'s scales."""

        def holds(weight: QuantizedWeight) -> bool:
            matrix = unsmoothed(weight.to(effective.device).matrix(effective.dtype), self.smoothing)
            return matrix.to(effective.dtype).equal(effective)

        if known.codes.shape != effective.shape:
            return None
        if holds(known):
            return known
        # The user may have changed it and kept it on the grid, as pruning does.
        nearest = QuantizedWeight.nearest(smoothed(effective, self.smoothing).nan_to_num(), known.how)
        return nearest if holds(nearest) else None

    def round_input(self, x: Tensor, axis: int = -1, seed: int | None = None) -> Tensor:
        """In x's own units. `axis`, counted from the end, is the one that the site sums along."""
        if self.input is None:
            return x
        site, generator = self.to(x.device), codecs.generator_for(seed, x.device)
        if site.offset is None:
            return round_smoothed(x, self.input, site.smoothing, axis, generator)
        offset = along(site.offset, axis)
        return (round_smoothed(x - offset, self.input, site.smoothing, axis, generator) + offset).to(x.dtype)


def round_smoothed(
    x: Tensor, how: Quantization, smoothing: Tensor | None, axis: int = -1, generator: torch.Generator | None = None
) -> Tensor:
    """round(x / smoothing) * smoothing."""
    if smoothing is None:
        return how.round(x, axis, generator)
    smoothing = along(smoothing, axis)
    if how.scale is None:
        return (how.round(x / smoothing, axis, generator) * smoothing).to(x.dtype)
    return codecs.simulate(x, how.grid, smoothing * how.scale, axis, generator)
