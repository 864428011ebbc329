"""Measure how much each (input, weight) pair of quantizations changes a layer's output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .observers import Rows
from .operations import by_group
from .plan import Quantization
from .rounding import round_input, round_matrix

Pair = tuple[Quantization, Quantization]
_CHUNK_ELEMENTS = 1 << 20  # of one output, so that a vocabulary-sized layer needs no more memory than others
_SMALL_JOB_MACS = 1 << 27
_SHORTLIST, _SHORTLIST_MARGIN = 4, 1.03


def _sides(pairs: Sequence[Pair]) -> tuple[list[Quantization], list[Quantization]]:
    return list(dict.fromkeys(pair[0] for pair in pairs)), list(dict.fromkeys(pair[1] for pair in pairs))


def _chunks(
    matrix: Tensor, rows: int, weights: Sequence[Quantization]
) -> Iterator[tuple[Tensor, dict[Quantization, Tensor]]]:
    """Runs of output channels: in float, and under each quantization."""
    width = max(_CHUNK_ELEMENTS // rows, 256)
    for start in range(0, matrix.shape[1], width):
        part, rounded = matrix[:, start : start + width], {}
        for how in weights:
            scale = (
                how.scale.view(len(matrix), -1)[:, start : start + width].flatten()
                if isinstance(how.scale, Tensor)
                else None
            )
            rounded[how] = round_matrix(part, how if scale is None else replace(how, scale=scale))
        yield part, rounded


def _weighted(rows: Rows, values: Tensor, groups: int) -> Tensor:
    """Scaled so that a plain sum of squares estimates the mean over all rows."""
    return by_group(values * rows.shares.sqrt()[:, None, None], groups)


def squared_errors(rows: Rows, matrix: Tensor, pairs: Sequence[Pair]) -> Tensor:
    """Each pair's mean squared output error."""
    (inputs, weights), groups, x = _sides(pairs), len(matrix), rows.values.float()
    rounded_inputs = {how: _weighted(rows, round_input(x, how), groups) for how in inputs}
    x, errors = _weighted(rows, x, groups), matrix.new_zeros(len(pairs), dtype=torch.float64)
    for part, rounded in _chunks(matrix, x.shape[1], weights):
        reference = x @ part.mT
        for index, (a, b) in enumerate(pairs):
            difference = (rounded_inputs[a] @ rounded[b].mT).sub_(reference)
            errors[index] += torch.linalg.vector_norm(difference, dim=-1).double().square().sum()
    return errors.cpu() / matrix.shape[:2].numel()


def _shortlist(rows: Rows, matrix: Tensor, pairs: Sequence[Pair]) -> list[Pair]:
    """Screen with one product per candidate instead of one per pair, by leaving out the error times the error."""
    (inputs, weights), groups, x = _sides(pairs), len(matrix), rows.values.float()
    noises = [_weighted(rows, round_input(x, how).sub_(x), groups) for how in inputs]
    x, count = _weighted(rows, x, groups), len(inputs) + len(weights)
    gram = matrix.new_zeros((count, count), dtype=torch.float64)
    for part, rounded in _chunks(matrix, x.shape[1], weights):
        effects = part.new_empty((count, groups, x.shape[1], part.shape[1]))
        factors = [*((noise, part) for noise in noises), *((x, weight.sub_(part)) for weight in rounded.values())]
        for effect, (left, right) in zip(effects, factors, strict=True):
            torch.bmm(left, right.mT, out=effect)
        gram += effects.flatten(1) @ effects.flatten(1).T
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
        y = (by_group(x, len(matrix)) @ weight.mT).transpose(0, 1).flatten(1)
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
