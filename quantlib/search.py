"""Measure how much each (input, weight) pair of quantizations changes a layer's output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .operations import multiply_rows
from .plan import Quantization
from .rounding import round_input, round_matrix
from .sampling import Rows

Pair = tuple[Quantization, Quantization]
_WEIGHT_ELEMENTS = 1 << 22  # so that a vocabulary-sized layer needs no more memory than others
_ROW_ELEMENTS = 1 << 19
_SMALL_JOB_MACS = 1 << 24
_SHORTLIST, _SHORTLIST_MARGIN = 4, 1.03


def _sides(pairs: Sequence[Pair]) -> tuple[list[Quantization], list[Quantization]]:
    return list(dict.fromkeys(pair[0] for pair in pairs)), list(dict.fromkeys(pair[1] for pair in pairs))


def _weight_parts(matrix: Tensor, weights: Sequence[Quantization]) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Runs of output channels: in float, and under each quantization."""
    width = max(_WEIGHT_ELEMENTS // matrix[:, 0].numel(), 1)
    for start in range(0, matrix.shape[1], width):
        part, rounded = matrix[:, start : start + width], []
        for how in weights:
            if isinstance(how.scale, Tensor):
                how = replace(how, scale=how.scale.view(len(matrix), -1)[:, start : start + width].flatten())
            rounded.append(round_matrix(part, how))
        yield part, rounded


def _row_parts(rows: Rows, matrix: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of rows with their shares, short enough to stay in cache."""
    widest = max(rows.values[0].numel(), matrix.shape[:2].numel())
    height = max(_ROW_ELEMENTS // widest, 256 // len(matrix), 1) if matrix.is_cpu else len(rows.values)
    return zip(rows.values.float().split(height), rows.shares.split(height), strict=True)


def energy(outputs: Tensor, shares: Tensor) -> Tensor:
    """An estimate of the mean, over all of a layer's rows, of a row's sum of squares."""
    return torch.linalg.vector_norm(outputs, dim=1).double().square() @ shares.double()


def squared_errors(rows: Rows, matrix: Tensor, pairs: Sequence[Pair]) -> Tensor:
    """Each pair's mean squared output error."""
    (inputs, weights), errors = _sides(pairs), matrix.new_zeros(len(pairs), dtype=torch.float64)
    for part, rounded in _weight_parts(matrix, weights):
        for x, shares in _row_parts(rows, part):
            reference, rounded_inputs = multiply_rows(x, part), {how: round_input(x, how) for how in inputs}
            for index, (a, b) in enumerate(pairs):
                output = multiply_rows(rounded_inputs[a], rounded[weights.index(b)])
                errors[index] += energy(output.sub_(reference), shares)
    return errors.cpu() / matrix.shape[:2].numel()


def _shortlist(rows: Rows, matrix: Tensor, pairs: Sequence[Pair]) -> list[Pair]:
    """Screen with one product per candidate instead of one per pair, by leaving out the error times the error."""
    inputs, weights = _sides(pairs)
    gram = matrix.new_zeros([len(inputs) + len(weights)] * 2, dtype=torch.float64)
    for part, rounded in _weight_parts(matrix, weights):
        weight_noises = [weight.sub_(part) for weight in rounded]
        for x, shares in _row_parts(rows, part):
            effects = [multiply_rows(round_input(x, how).sub_(x), part) for how in inputs]
            effects += [multiply_rows(x, noise) for noise in weight_noises]
            by_row = torch.stack(effects, 1)
            gram += torch.tensordot(shares.double(), (by_row @ by_row.mT).double(), 1)
    gram = gram.cpu()
    a, b = torch.tensor([(inputs.index(a), len(inputs) + weights.index(b)) for a, b in pairs]).T
    apart = gram[a, a] + gram[b, b]
    estimates, order = (apart + 2 * gram[a, b]).sort(stable=True)
    close = order[estimates <= estimates[0].abs() * _SHORTLIST_MARGIN][:_SHORTLIST].tolist()
    # The pair that two separate searches would pick always competes, so the result is never worse than theirs.
    return [pairs[index] for index in sorted({*close, int(apart.argmin())})]


def cosine_distance(output: Tensor, reference: Tensor) -> Tensor:
    return 1 - torch.cosine_similarity(output.flatten().double(), reference.flatten().double(), 0, eps=1e-300)


def losses(
    rows: Rows, matrix: Tensor, bias: Tensor | None, pairs: Sequence[Pair], loss: str | Callable[..., Any]
) -> Tensor:
    """Each pair's loss. A function gets the (rows, output channels) outputs, quantized and then in float."""
    if loss == "mse":
        return squared_errors(rows, matrix, pairs)
    function, x = loss if callable(loss) else cosine_distance, rows.values[rows.is_uniform].float()

    def output(x: Tensor, weight: Tensor) -> Tensor:
        y = multiply_rows(x, weight)
        return y if bias is None else y + bias

    reference = output(x, matrix)
    found = [float(function(output(round_input(x, a), round_matrix(matrix, b)), reference)) for a, b in pairs]
    return torch.tensor(found, dtype=torch.float64)


def least(pairs: Sequence[Pair], errors: Tensor, layer: str) -> Pair:
    if not errors.isfinite().any():
        raise ValueError(f"The loss of layer {layer!r} is not finite for any candidate.")
    return pairs[int(errors.nan_to_num(torch.inf).argmin())]


def best_pair(
    layer: str, rows: Rows, matrix: Tensor, bias: Tensor | None, pairs: Sequence[Pair], loss: str | Callable[..., Any]
) -> Pair:
    is_large = len(rows.values) * matrix.numel() * len(pairs) > _SMALL_JOB_MACS
    if loss == "mse" and is_large and len(pairs) > sum(map(len, _sides(pairs))):
        pairs = _shortlist(rows, matrix, pairs)
    return pairs[0] if len(pairs) == 1 else least(pairs, losses(rows, matrix, bias, pairs, loss), layer)
