"""Primitives with two bodies, one for tensors and one for Numba's scalars, so that the rounding rule has one."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

_INT32, _FLOAT32 = ir.IntType(32), ir.FloatType()


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return torch.where(condition, chosen, otherwise)


def copysign(magnitude: Any, sign: Any) -> Any:
    return torch.copysign(magnitude, sign)


def bit_and(x: Any, mask: Any) -> Any:
    """AND the bit patterns of two floats. With a mask of Inf, this is the power of two at or below |x|."""
    bits = torch.int64 if x.dtype == torch.float64 else torch.int32
    return (x.view(bits) & mask.view(bits)).view(x.dtype)


@overload(where)
def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    def scalar(condition: Any, chosen: Any, otherwise: Any) -> Any:
        return _select(condition, chosen, otherwise)

    return scalar


@overload(copysign)
def _copysign(magnitude: Any, sign: Any) -> Any:
    import math

    def scalar(magnitude: Any, sign: Any) -> Any:
        return math.copysign(magnitude, sign)

    return scalar


@overload(bit_and)
def _bit_and(x: Any, mask: Any) -> Any:
    def scalar(x: Any, mask: Any) -> Any:
        return float_from_bits(bits_of(x) & bits_of(mask))

    return scalar


@intrinsic
def _select(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    return chosen(condition, chosen, chosen), lambda context, builder, signature, args: builder.select(*args)


@intrinsic
def bits_of(_: Any, x: Any) -> Any:
    return types.uint32(types.float32), lambda context, builder, signature, args: builder.bitcast(args[0], _INT32)


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.uint32), lambda context, builder, signature, args: builder.bitcast(args[0], _FLOAT32)


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """A pointer to elements of the type of `like`. It costs far less per call than a NumPy view of a tensor."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(types.intp, like), generate


@intrinsic
def widen(_: Any, stored: Any) -> Any:
    """To float32. Numba has no 16-bit floats on the CPU: int16 stands for float16, and uint16 for bfloat16."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if stored == types.int16:
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), _FLOAT32)
        if stored == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(args[0], _INT32), _INT32(16)), _FLOAT32)
        return args[0]

    return types.float32(stored), generate


@intrinsic
def narrow(_: Any, x: Any, like: Any) -> Any:
    """The inverse of `widen`, with ties to even."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if like == types.int16:
            return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))
        if like == types.uint16:
            # A NaN survives the carry: it came from bfloat16, so its low half is zero.
            bits = builder.bitcast(args[0], _INT32)
            is_odd = builder.and_(builder.lshr(bits, _INT32(16)), _INT32(1))
            rounded = builder.add(builder.add(bits, _INT32(0x7FFF)), is_odd)
            return builder.trunc(builder.lshr(rounded, _INT32(16)), ir.IntType(16))
        return args[0]

    return like(types.float32, like), generate
