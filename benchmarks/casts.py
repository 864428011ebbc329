"""Time the casts beside `clone` and the peers, and the MAC reference: python -m benchmarks.casts"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import quantlib as ql

from .peers import checked_casts
from .timing import interleaved

FORMATS = ("int8", "e5m2", "e4m3fn", "e3m4", "hif8")
BLOCK_FORMATS = ("mxfp8", "mxfp6", "mxfp4", "mxint8", "nvfp4")
MEDIUM, LARGE = (16, 64, 32, 32), (256, 64, 32, 32)
ROUNDS = {MEDIUM: 20, LARGE: 4}

Row = dict[str, Any]


def _images(shape: tuple[int, ...], device: str) -> dict[str, Tensor]:
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    return {"contiguous": x, "channels-last": x.contiguous(memory_format=torch.channels_last)}


def _scale(name: str) -> float:
    """A power of two, at which every peer computes the same values."""
    return 2.0 ** round(math.log2(4 / ql.get_format(name).target))


def _time(calls: dict[str, Callable[[], object]], x: Tensor) -> dict[str, float]:
    return interleaved(calls, ROUNDS[tuple(x.shape)] if x.is_cpu else 20, x.is_cuda)  # type: ignore[index]


def _row(work: str, name: str, x: Tensor, seconds: float, clone_seconds: float, limit: float = math.nan) -> Row:
    where = {"work": work, "format": name, "device": x.device.type, "elements": x.numel(), "seconds": seconds}
    return where | {"ratio": seconds / clone_seconds, "max_ratio": limit}


def _beside_peers(shape: tuple[int, ...], device: str) -> Iterator[Row]:
    limit = 1.3 if (device, shape) == ("cuda", LARGE) else 2
    for layout, x in _images(shape, device).items():
        for name in FORMATS:
            scale = torch.tensor(_scale(name), device=device)
            peers = {peer: partial(cast, x, scale) for peer, cast in checked_casts(name, x, scale).items()}
            seconds = _time({"clone": x.clone, "ours": partial(ql.fake_quantize, x, name, _scale(name)), **peers}, x)
            row = _row(f"fake_quantize, {layout}", name, x, seconds["ours"], seconds["clone"], limit)
            if peers:
                best = min(peers, key=seconds.__getitem__)
                row |= {"best_peer": best, "speedup": seconds[best] / seconds["ours"]}
                if device == "cpu" and not ql.get_format(name).is_integer:
                    row["min_speedup"] = 2
            yield row


def _variants(shape: tuple[int, ...], device: str) -> Iterator[Row]:
    images = _images(shape, device)
    x = images["contiguous"]
    for name in ("nf4", "posit8") if device == "cpu" else ():
        seconds = _time({"clone": x.clone, "ours": partial(ql.fake_quantize, x, name, _scale(name))}, x)
        yield _row("fake_quantize, table", name, x, seconds["ours"], seconds["clone"], 5)
    for name in ("int8", "e4m3fn", "hif8"):
        scale = _scale(name)
        scales = torch.linspace(scale, 2 * scale, shape[1], device=device).view(-1, 1, 1)
        calls: dict[str, Callable[[], object]] = {
            **{f"per channel, {key}": partial(ql.fake_quantize, image, name, scales) for key, image in images.items()},
            "float16": partial(ql.fake_quantize, x.half(), name, scale),
            "bfloat16": partial(ql.fake_quantize, x.bfloat16(), name, scale),
            "encode": partial(ql.encode, x, name, scale),
            "decode": partial(ql.decode, ql.encode(x, name, scale), name, scale),
        }
        seconds = _time({"clone": x.clone, **calls}, x)
        yield from (_row(work, name, x, seconds[work], seconds["clone"]) for work in calls)


def _blocks(shape: tuple[int, ...], device: str) -> Iterator[Row]:
    images = _images(shape, device)
    x = images["contiguous"]
    axes = {"last axis": (x, -1), **{f"channels, {layout}": (image, 1) for layout, image in images.items()}}
    for name in BLOCK_FORMATS:
        calls: dict[str, Callable[[], object]] = {
            f"blocks, {key}": partial(ql.fake_quantize, image, name, axis=axis) for key, (image, axis) in axes.items()
        }
        seconds = _time({"clone": x.clone, **calls}, x)
        yield from (_row(work, name, x, seconds[work], seconds["clone"]) for work in calls)


def _mac() -> Iterator[Row]:
    """128 tokens through a layer of BERT's width, on each of the three multipliers."""
    generator = torch.Generator().manual_seed(0)
    operands, count = [torch.randn(shape, generator=generator) for shape in ((128, 768), (768, 256))], 128 * 768 * 256
    codes = {name: [ql.encode(x, name, _scale(name)) for x in operands] for name in ("int8", "e3m4", "hif8")}
    seconds = interleaved({name: partial(ql.mac.matmul, a, b, name, name) for name, (a, b) in codes.items()}, 3)
    for name in codes:
        where = {"work": "mac.matmul", "format": name, "device": "cpu", "elements": count, "seconds": seconds[name]}
        yield where | {"min_per_second": 50e6}


def run(device: str = "cpu") -> pd.DataFrame:
    """A row per measurement. `ratio` is our time over a copy's, and `speedup` the best peer's over ours.

    `met` says whether the row is within its `max_ratio`, `min_speedup` and `min_per_second`, where it has them.
    """
    # After freeing a block this large, glibc keeps smaller ones. Otherwise page faults fall on random contestants.
    torch.empty(31 << 20, dtype=torch.uint8)
    rows: list[Row] = []
    with torch.no_grad():
        rows += [row for shape in ROUNDS for row in _beside_peers(shape, device)]
        # On a GPU the smaller size would time the launch, not the kernel.
        shapes = (MEDIUM, LARGE) if device == "cpu" else (LARGE,)
        rows += [row for work in (_variants, _blocks) for shape in shapes for row in work(shape, device)]
    table = pd.DataFrame([*rows, *(_mac() if device == "cpu" else [])])
    table = table.reindex(columns=table.columns.union(["min_speedup", "min_per_second"], sort=False))
    table["per_second"] = table["elements"] / table["seconds"]
    missed = table.eval("ratio > max_ratio or speedup < min_speedup or per_second < min_per_second")
    return table.assign(met=~missed)


if __name__ == "__main__":
    print(run().to_string(index=False, na_rep="", float_format="{:.3g}".format))
