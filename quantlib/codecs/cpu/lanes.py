"""Vectors with a tensor's operators, which write LLVM instructions in place of computing.

Left to itself, LLVM sizes a vector by a loop's widest type, which wastes most of each instruction on 8 or 16 bits.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import typeof
from numba.core import cgutils

_TYPES = {
    torch.float32: ir.FloatType(),
    torch.float16: ir.HalfType(),
    torch.int32: ir.IntType(32),
    torch.int16: ir.IntType(16),
    torch.uint8: ir.IntType(8),
}
# Numba has no 16-bit floats on the CPU, so two integer types stand for them.
LIKE = {
    torch.float32: np.float32(0),
    torch.float16: np.int16(0),
    torch.bfloat16: np.uint16(0),
    torch.uint8: np.uint8(0),
}
_STORED = {typeof(like): dtype for dtype, like in LIKE.items()}
_INT32 = _TYPES[torch.int32]


def _operator(on_floats: str | None, on_integers: str | None, *predicate: str) -> Any:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        emit = getattr(self.builder, (on_floats if self.dtype.is_floating_point else on_integers) or "")
        return Lanes(self.builder, emit(*predicate, self.value, self.like(other).value))

    return apply


class Lanes:
    """As in a tensor, integers compare as signed. Unlike there, they shift right and widen as unsigned."""

    __add__, __sub__ = _operator("fadd", "add"), _operator("fsub", "sub")
    __mul__, __truediv__ = _operator("fmul", "mul"), _operator("fdiv", None)
    __and__, __or__, __xor__ = _operator(None, "and_"), _operator(None, "or_"), _operator(None, "xor")
    __lshift__, __rshift__ = _operator(None, "shl"), _operator(None, "lshr")
    __gt__, __lt__ = _operator("fcmp_ordered", "icmp_signed", ">"), _operator("fcmp_ordered", "icmp_signed", "<")
    __ne__ = _operator("fcmp_unordered", "icmp_signed", "!=")

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.width = builder, value, value.type.count
        self.dtype = next((dtype for dtype, own in _TYPES.items() if own == value.type.element), torch.bool)

    @classmethod
    def filled(cls, builder: Any, scalar: Any, width: int) -> "Lanes":
        first = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT32(0))
        return cls(builder, first).pick([0] * width)

    def load(self) -> "Lanes":
        """So that a number can stand for memory that holds it everywhere."""
        return self

    def split(self, width: int) -> list["Lanes"]:
        return [self.pick(range(lane, lane + width)) for lane in range(0, self.width, width)]

    def like(self, other: Any) -> "Lanes":
        return other if isinstance(other, Lanes) else Lanes(self.builder, self.value.type(other))

    def _call(self, name: str, *others: Any) -> "Lanes":
        args, kind = [self.value, *others], self.value.type
        name = f"llvm.{name}.v{self.width}{kind.element.intrinsic_name}"
        signature = ir.FunctionType(kind, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Lanes(self.builder, self.builder.call(function, args))

    def __abs__(self) -> "Lanes":
        return self._call("fabs") if self.dtype.is_floating_point else self._call("abs", cgutils.false_bit)

    def maximum(self, other: Any) -> "Lanes":
        """Of unsigned integers."""
        return self._call("umax", self.like(other).value)

    def minus_or_zero(self, other: "Lanes") -> "Lanes":
        return self._call("usub.sat", other.value)

    def where(self, condition: "Lanes", otherwise: Any) -> "Lanes":
        return Lanes(self.builder, self.builder.select(condition.value, self.value, self.like(otherwise).value))

    def view(self, dtype: torch.dtype) -> "Lanes":
        kind = ir.VectorType(_TYPES[dtype], self.width * self.dtype.itemsize // dtype.itemsize)
        return Lanes(self.builder, self.builder.bitcast(self.value, kind))

    def to(self, dtype: torch.dtype) -> "Lanes":
        widen, narrow = ("fpext", "fptrunc") if self.dtype.is_floating_point else ("zext", "trunc")
        resize = widen if dtype.itemsize > self.dtype.itemsize else narrow
        emit = getattr(self.builder, "sitofp" if dtype.is_floating_point > self.dtype.is_floating_point else resize)
        return Lanes(self.builder, emit(self.value, ir.VectorType(_TYPES[dtype], self.width)))

    def pick(self, lanes: Iterable[int], more: "Lanes | None" = None) -> "Lanes":
        """Some lanes, whose numbers go on into `more`."""
        order = ir.VectorType(_INT32, len(lanes := list(lanes)))(lanes)
        return Lanes(self.builder, self.builder.shuffle_vector(self.value, (more or self).value, order))

    def item(self, lane: int) -> Any:
        return self.builder.extract_element(self.value, _INT32(lane))

    def largest(self, width: int) -> "Lanes":
        """Fold halves together by `maximum`, down to `width` lanes."""
        half = self.width // 2
        return self if half < width else self.pick(range(half)).maximum(self.pick(range(half, 2 * half))).largest(width)


@dataclass
class Elements:
    """The memory under one vector: `width` elements of Numba's type `kind`, from element `at` after `origin`."""

    builder: Any
    origin: Any
    kind: Any
    at: Any
    width: int

    @property
    def dtype(self) -> torch.dtype:
        return _STORED[self.kind]

    def spread(self, factor: int) -> "Elements":
        """Where each lane stands for `factor` neighbours."""
        return replace(self, at=self.builder.mul(self.at, self.at.type(factor)), width=self.width * factor)

    def split(self, width: int) -> list["Elements"]:
        starts = (self.builder.add(self.at, self.at.type(lane)) for lane in range(0, self.width, width))
        return [replace(self, at=at, width=width) for at in starts]

    def _element(self, index: Any) -> Any:
        return self.builder.gep(self.origin, [index])

    def __getitem__(self, index: int) -> Lanes:
        """A constant, counted from the origin, in every lane."""
        constant = self.builder.load(self._element(_INT32(index)))
        constant.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return Lanes.filled(self.builder, constant, self.width)

    def _vector(self) -> Any:
        kind = ir.VectorType(self.origin.type.pointee, self.width)
        return self.builder.bitcast(self._element(self.at), kind.as_pointer())

    def load(self) -> Lanes:
        return Lanes(self.builder, self.builder.load(self._vector(), align=1))

    def store(self, lanes: Lanes) -> None:
        place = self._vector()
        self.builder.store(self.builder.bitcast(lanes.value, place.type.pointee), place, align=1)

    def floats(self) -> Lanes:
        if self.dtype == torch.bfloat16:
            return (self.load().to(torch.int32) << 16).view(torch.float32)
        return self.load().view(self.dtype).to(torch.float32)

    def take(self, indices: "Elements", dtype: torch.dtype) -> Lanes:
        """Look `indices` up in a table of `dtype` at the origin. Memory yields them far faster than lanes do."""
        builder, found = self.builder, ir.VectorType(_TYPES[dtype], indices.width)(None)
        table = builder.bitcast(self.origin, _TYPES[dtype].as_pointer())
        for lane in range(indices.width):
            index = builder.load(indices._element(builder.add(indices.at, indices.at.type(lane))))
            entry = builder.load(builder.gep(table, [builder.zext(index, self.at.type)]))
            found = builder.insert_element(found, entry, _INT32(lane))
        return Lanes(builder, found)

    def spilled(self, lanes: Lanes) -> "Elements":
        """A copy of `lanes` on the stack."""
        copy = cgutils.alloca_once_value(self.builder, lanes.value)
        # This empty statement keeps LLVM from seeing through the copy.
        self.builder.asm(ir.FunctionType(ir.VoidType(), [copy.type]), "", "r,~{memory}", [copy], side_effect=True)
        origin = self.builder.bitcast(copy, lanes.value.type.element.as_pointer())
        return replace(self, origin=origin, at=self.at.type(0), width=lanes.width)
