"""Measure how much each (input, weight) pair of quantizations changes a layer's output."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..calibration.sampling import Rows
from ..plan import Quantization
from ..plan.matrices import multiply_rows
from ..plan.weights import for_outputs, round_matrix

Pair = tuple[Quantization | None, Quantization]  # an input of None stays in float
Loss = str | Callable[..., Any]
_WEIGHT_ELEMENTS = 1 << 22  # so that a vocabulary-sized layer needs no more memory than others
_ROW_ELEMENTS = 1 << 19
_SMALL_JOB_MACS = 1 << 24
_SHORTLIST, _SHORTLIST_MARGIN = 4, 1.03


def _sides(pairs: Sequence[Pair]) -> tuple[list[Quantization | None], list[Quantization]]:
    return list(dict.fromkeys(pair[0] for pair in pairs)), list(dict.fromkeys(pair[1] for pair in pairs))


def _rounded(x: Tensor, how: Quantization | None) -> Tensor:
    return how.round(x) if how else x.clone()


def _weight_parts(matrix: Tensor, weights: Sequence[Quantization]) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Runs of output channels: in float, and under each quantization."""
    width = max(_WEIGHT_ELEMENTS // matrix[:, 0].numel(), 1)
    for start in range(0, matrix.shape[1], width):
        outputs = slice(start, start + width)
        part = matrix[:, outputs]
        yield part, [round_matrix(part, for_outputs(how, len(matrix), outputs)) for how in weights]


def _row_parts(rows: Rows, matrix: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of rows with their shares, short enough to stay in cache."""
    widest = max(rows.values[0].numel(), matrix.shape[:2].numel())
    height = max(_ROW_ELEMENTS // widest, 256 // len(matrix), 1) if matrix.is_cpu else len(rows.values)
    return zip(rows.values.float().split(height), rows.shares.split(height), strict=True)


def _exact(x: Tensor) -> Tensor:
    """In float64, which Apple's GPUs lack."""
    return x.double() if x.is_cuda else x.cpu().double()


def energy(outputs: Tensor, shares: Tensor) -> Tensor:
    """An estimate of the mean, over all of a layer's rows, of a row's sum of squares."""
    return _exact(torch.linalg.vector_norm(outputs, dim=1)).square() @ _exact(shares)


def squared_errors(rows: Rows, matrix: Tensor, pairs: Sequence[Pair]) -> Tensor:
    """Each pair's mean squared output error."""
    (inputs, weights), errors = _sides(pairs), _exact(matrix.new_zeros(len(pairs)))
    for part, rounded in _weight_parts(matrix, weights):
        for x, shares in _row_parts(rows, part):
            reference, rounded_inputs = multiply_rows(x, part), {how: _rounded(x, how) for how in inputs}
            for index, (a, b) in enumerate(pairs):
                output = multiply_rows(rounded_inputs[a], rounded[weights.index(b)])
                errors[index] += energy(output.sub_(reference), shares)
    return errors.cpu() / matrix.shape[:2].numel()


def _screen(rows: Rows, matrix: Tensor, pairs: Sequence[Pair]) -> tuple[Tensor, list[int]]:
    """Estimates of `squared_errors`, and the few pairs worth measuring.

    Leaving out the error times the error takes one product per candidate instead of one per pair.
    """
    inputs, weights = _sides(pairs)
    gram = _exact(matrix.new_zeros([len(inputs) + len(weights)] * 2))
    for part, rounded in _weight_parts(matrix, weights):
        weight_noises = [weight.sub_(part) for weight in rounded]
        for x, shares in _row_parts(rows, part):
            effects = [multiply_rows(_rounded(x, how).sub_(x), part) for how in inputs]
            effects += [multiply_rows(x, noise) for noise in weight_noises]
            by_row = torch.stack(effects, 1)
            gram += torch.tensordot(_exact(shares), _exact(by_row @ by_row.mT), 1)
    gram = gram.cpu()
    a, b = torch.tensor([(inputs.index(a), len(inputs) + weights.index(b)) for a, b in pairs]).T
    apart = gram[a, a] + gram[b, b]
    estimates = apart + 2 * gram[a, b]
    ranked, order = estimates.sort(stable=True)
    close = order[ranked <= ranked[0].abs() * _SHORTLIST_MARGIN][:_SHORTLIST].tolist()
    # The pair that two separate searches would pick always competes, so the result is never worse than theirs.
    return estimates / matrix.shape[:2].numel(), sorted({*close, int(apart.argmin())})


def cosine_distance(output: Tensor, reference: Tensor) -> Tensor:
    return 1 - torch.cosine_similarity(_exact(output).flatten(), _exact(reference).flatten(), 0, eps=1e-300)


def losses(rows: Rows, matrix: Tensor, bias: Tensor | None, pairs: Sequence[Pair], loss: Loss) -> Tensor:
    """Each pair's loss. A function gets the (rows, output channels) outputs, quantized and then in float."""
    if loss == "mse":
        return squared_errors(rows, matrix, pairs)
    function = loss if callable(loss) else cosine_distance
    x = rows.values[rows.is_uniform].float()

    def output(x: Tensor, weight: Tensor) -> Tensor:
        y = multiply_rows(x, weight)
        return y if bias is None else y + bias

    reference = output(x, matrix)
    found = [float(function(output(_rounded(x, a), round_matrix(matrix, b)), reference)) for a, b in pairs]
    return torch.tensor(found, dtype=torch.float64)


def screened_losses(
    rows: Rows, matrix: Tensor, bias: Tensor | None, pairs: Sequence[Pair], loss: Loss
) -> tuple[Tensor, list[bool]]:
    """`losses`, and which of them are estimates: a large layer measures only the pairs that may win."""
    is_large = len(rows.values) * matrix.numel() * len(pairs) > _SMALL_JOB_MACS
    inputs, weights = _sides(pairs)
    if loss != "mse" or not is_large or len(pairs) <= len(inputs) + len(weights):
        return losses(rows, matrix, bias, pairs, loss), [False] * len(pairs)
    errors, shortlist = _screen(rows, matrix, pairs)
    if len(shortlist) == 1:
        return errors, [True] * len(pairs)
    measured = squared_errors(rows, matrix, [pairs[index] for index in shortlist])
    # The estimates leave a term out, so one must not undercut what was measured.
    errors = errors.clamp(min=math.nextafter(float(measured.min()), math.inf))
    errors[shortlist] = measured
    return errors, [index not in shortlist for index in range(len(pairs))]
