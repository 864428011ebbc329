"""Codes and scales at their true width."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from .. import codecs
from ..formats import Format
from .quantization import POWERS_OF_TWO, Quantization

_E8M0_BIAS = 127
_CHUNK = 1 << 20  # codes at a time, each of which takes a byte per bit on the way


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """8-bit codes keep their shape. Others become one stream of bytes, with the first code in the lowest bits."""
    if bits == 8:
        return codes.to("cpu", torch.uint8).contiguous()
    if bits == 4:  # the usual case below 8, many times faster this way
        pairs = torch.nn.functional.pad(codes.to("cpu", torch.uint8).flatten(), (0, codes.numel() % 2)).view(-1, 2)
        return pairs[:, 0] | pairs[:, 1] << 4
    shifts = np.arange(bits, dtype=np.uint8)
    chunks = (chunk.numpy()[:, None] >> shifts & 1 for chunk in codes.cpu().flatten().split(_CHUNK))
    return torch.from_numpy(np.concatenate([np.packbits(chunk, bitorder="little") for chunk in chunks]))


def unpack_bits(packed: Tensor, bits: int, shape: list[int]) -> Tensor:
    count = math.prod(shape)
    dtype: Any = np.uint8 if bits <= 8 else np.int32
    if packed.dtype != torch.uint8 or packed.numel() != math.ceil(count * bits / 8):
        raise ValueError(f"{packed.numel()} elements of {packed.dtype} do not hold {count} codes of {bits} bits")
    if bits == 8:
        return packed.view(shape)
    if bits == 4:
        return torch.stack([packed & 15, packed >> 4], 1).flatten()[:count].view(shape)
    codes = []
    for chunk in packed.split(_CHUNK // 8 * bits):
        digits = np.unpackbits(chunk.numpy(), count=len(chunk) * 8 // bits * bits, bitorder="little").reshape(-1, bits)
        codes.append(sum(digits[:, place].astype(dtype) << place for place in range(bits)))
    return torch.from_numpy(np.concatenate(codes)[:count]).view(shape)


@dataclass(frozen=True)
class StoredCodes:
    """Codes that stay in their file until they are needed, since a large model's would not fit in memory."""

    path: Path
    name: str
    bits: int
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.shape) * self.bits / 8)

    def packed(self) -> Tensor:
        with safetensors.safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name).clone()

    def to(self, device: torch.device | str) -> Tensor:
        return unpack_bits(self.packed(), self.bits, [*self.shape]).to(device)


def in_memory(tensor: Tensor | StoredCodes) -> Tensor:
    return tensor.packed() if isinstance(tensor, StoredCodes) else tensor


def encode_scales(how: Quantization) -> Tensor:
    """In the scales' own format."""
    assert isinstance(how.scale, Tensor)
    if isinstance(how.scale_format, Format):
        return codecs.codes_of(how.scale, how.scale_format, how.tensor_scale or 1.0)
    if how.scale_format in POWERS_OF_TWO:
        return (how.scale.frexp().exponent - 1 + _E8M0_BIAS).to(torch.uint8)
    return how.scale.to(getattr(torch, how.scale_format))


def decode_scales(stored: Tensor, scale_format: str | Format, tensor_scale: float | None) -> Tensor:
    if isinstance(scale_format, Format):
        return codecs.values_of(stored, scale_format, tensor_scale or 1.0).clamp(min=2.0**-149)
    if scale_format in POWERS_OF_TWO:
        return torch.ldexp(torch.ones(stored.shape, device="cpu"), stored.int() - _E8M0_BIAS)
    return stored.float()
