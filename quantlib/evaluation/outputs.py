"""How far a quantized model's output is from the float model's, sample by sample."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..calibration.batches import Feed, as_mask
from .intervals import Scores

# What is summed over each sample's rows: the middle three for logits, and the last two for features.
_SUMS = ("error_energy", "energy", "positions", "agreeing", "kl", "vectors", "cosine")
# A mapping's main output, best first, and whether it scores classes.
_MAIN_KEYS = {"logits": True, "logits_per_image": True, "out": True}
_MAIN_KEYS |= dict.fromkeys(("text_embeds", "image_embeds", "predicted_depth", "last_hidden_state"), False)
_SPAN_KEYS = ("start_logits", "end_logits")
_ELEMENTS_AT_ONCE = 1 << 20  # on the CPU, which keeps the temporaries in cache


class Part(NamedTuple):
    """One tensor of an output, without its padding."""

    rows: Tensor  # (positions, classes or features). A class that cannot be chosen is -inf
    samples: Tensor  # which sample each row belongs to
    are_logits: bool


def output_mask(feed: Feed, batch: Any) -> Tensor | None:
    """An encoder-decoder's output has the decoder's positions."""
    if isinstance(batch, Mapping) and "decoder_input_ids" in batch:
        return as_mask(batch.get("decoder_attention_mask"))
    return feed.mask_of(batch)


def parts_of(output: Any, samples: int, mask: Tensor | None = None) -> list[Part]:
    tensors, are_logits = _main_tensors(output, mask)
    if not (tensors := [x for x in tensors if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]):
        raise ValueError("The model's output holds no floating-point tensor. Pass a forward= that returns one.")
    return [_part(x, samples, mask, are_logits) for x in tensors]


def _main_tensors(output: Any, mask: Tensor | None) -> tuple[list[Any], bool]:
    """The tensors to compare, and whether they are logits."""
    if isinstance(output, Tensor):
        return [output], True
    if not isinstance(output, Mapping):
        if hasattr(output, "logits"):
            return [output.logits], True
        tensors = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.ndim]
        return tensors, len(tensors) == 1
    if _SPAN_KEYS[0] in output:
        spans = [output[key] for key in _SPAN_KEYS]
        return [x if mask is None else x.masked_fill(~mask.to(x.device), -torch.inf) for x in spans], True
    for key, are_logits in _MAIN_KEYS.items():
        if output.get(key) is not None:
            return [output[key]], are_logits
    return [x for x in tree_leaves(dict(output)) if isinstance(x, Tensor) and x.ndim], False


def _part(x: Tensor, samples: int, mask: Tensor | None, are_logits: bool) -> Part:
    if x.ndim > 3:  # an image's classes come before its pixels
        x = x.movedim(1, -1)
    if x.ndim == 3 and len(x) != samples == x.shape[1]:  # time first
        x = x.transpose(0, 1)
    rows = x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1)
    owners = torch.arange(len(rows), device=x.device) * samples // len(rows)
    if mask is not None and x.ndim == 3 and x.shape[:2] == mask.shape:
        is_real = mask.flatten().to(x.device)
        rows, owners = rows[is_real], owners[is_real]
    return Part(rows, owners, are_logits and rows.shape[1] > 1)


def kl_divergence(logits: Tensor, reference: Tensor, axis: int = -1) -> Tensor:
    """KL(reference || logits) in nats, over the classes on `axis`."""
    log_p, log_q = reference.float().log_softmax(axis), logits.float().log_softmax(axis)
    p = log_p.exp()
    return (p * (log_p - log_q)).masked_fill_(p == 0, 0).sum(axis).clamp(min=0)


def _row_sums(own: Tensor, reference: Tensor, are_logits: bool) -> Tensor:
    """(rows, `_SUMS`)."""
    x, y = (rows.float().masked_fill(reference.isneginf(), 0) for rows in (own, reference))
    sums = {"error_energy": (x - y).square_().sum(1), "energy": y.square().sum(1)}
    ones = torch.ones_like(sums["energy"])
    if are_logits:
        agrees = own.max(1).indices == reference.max(1).indices
        sums |= {"positions": ones, "agreeing": agrees.float(), "kl": kl_divergence(own, reference)}
    elif own.shape[1] > 1:
        sums |= {"vectors": ones, "cosine": torch.cosine_similarity(x, y).where(sums["error_energy"] != 0, 1)}
    return torch.stack([sums.get(key, 0 * ones) for key in _SUMS], 1)


@torch.no_grad()
def distances(parts: list[Part], references: list[Part], samples: int) -> list[dict[str, float]]:
    """Each sample's sums, for `fidelity`."""
    if [part.rows.shape for part in parts] != [part.rows.shape for part in references]:
        raise ValueError("The output's shape changes with quantization. Pass a forward= that returns raw scores.")
    totals = np.zeros((samples, len(_SUMS)))
    for own, reference in zip(parts, references, strict=True):
        height = max(_ELEMENTS_AT_ONCE * (1 if own.rows.is_cpu else 64) // own.rows.shape[1], 1)
        pieces = zip(own.rows.split(height), reference.rows.split(height), strict=True)
        sums = torch.cat([_row_sums(*piece, own.are_logits) for piece in pieces])
        # NumPy adds them up, since not every device has float64.
        np.add.at(totals, own.samples.cpu().numpy(), sums.cpu().numpy())
    return [dict(zip(_SUMS, row, strict=True)) for row in totals.tolist()]


def fidelity(outcomes: list[dict[str, Any]], counts: np.ndarray) -> Scores:
    """From `distances`. Logits give `agreement` and `kl`, and vectors of features `cosine`. All but KL are percent."""
    each = {key: np.array([outcome[key] for outcome in outcomes], np.float64) for key in _SUMS}
    total = {key: counts @ values for key, values in each.items()}
    scores = {}
    if each["positions"].any():
        positions = np.maximum(total["positions"], 1)
        scores = {"agreement": 100 * total["agreeing"] / positions, "kl": total["kl"] / positions}
    elif each["vectors"].any():
        scores = {"cosine": 100 * total["cosine"] / np.maximum(total["vectors"], 1)}
    scores["output_error"] = 100 * np.sqrt(total["error_energy"] / np.maximum(total["energy"], 1e-300))
    return scores
