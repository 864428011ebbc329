"""Primitives for the kernels. The first few have a body for tensors and one for Numba, so that the rule needs one."""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

_INT32, _FLOAT32 = ir.IntType(32), ir.FloatType()
INFINITY_BITS, MAGNITUDE_BITS = 0x7F800000, 0x7FFFFFFF
TASK_BYTES = 256


def _in_numba(emit: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a function of tensors its LLVM instructions. The result has the type of the last argument."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        typers = {2: lambda a, b: b, 3: lambda a, b, c: c}
        type_callable(function)(lambda context: typers[function.__code__.co_argcount])
        lower_builtin(function, types.VarArg(types.Any))(lambda context, builder, signature, args: emit(builder, *args))
        return function

    return register


def _on_bits(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda b, *floats: b.bitcast(operation(b, *(b.bitcast(x, _INT32) for x in floats)), _FLOAT32)


def _as_integers(x: Any) -> Any:
    return x.view(torch.int64 if x.dtype == torch.float64 else torch.int32)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), args)


@_in_numba(ir.IRBuilder.select)
def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return torch.where(condition, chosen, otherwise)


@_in_numba(ir.IRBuilder.fdiv)
def divide(x: Any, divisor: Any) -> Any:
    """Correctly rounded, which Triton's operator is not."""
    return x / divisor


@_in_numba(_on_bits(ir.IRBuilder.and_))
def bit_and(x: Any, mask: Any) -> Any:
    """AND the bit patterns of two floats. With a mask of Inf, this is the power of two at or below |x|."""
    return (_as_integers(x) & _as_integers(mask)).view(x.dtype)


@_in_numba(_on_bits(ir.IRBuilder.or_))
def bit_or(x: Any, bits: Any) -> Any:
    return (_as_integers(x) | _as_integers(bits)).view(x.dtype)


@_in_numba(lambda b, x, origin: b.sitofp(b.sub(b.bitcast(x, _INT32), b.bitcast(origin, _INT32)), _FLOAT32))
def floats_between(x: Any, origin: Any) -> Any:
    """The difference of two bit patterns, as a float: 1 / eps for each binade."""
    return (_as_integers(x) - _as_integers(origin)).to(x.dtype)


@intrinsic
def bits_of(_: Any, x: Any) -> Any:
    return types.uint32(types.float32), lambda context, builder, signature, args: builder.bitcast(args[0], _INT32)


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.uint32), lambda context, builder, signature, args: builder.bitcast(args[0], _FLOAT32)


@intrinsic
def shift(_: Any, bits: Any, left: Any, right: Any) -> Any:
    """bits << left >> right, in 32 bits. Numba's own shifts widen to 64, which halves a vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.lshr(builder.shl(args[0], args[1]), args[2])

    return types.int32(types.int32, types.int32, types.int32), generate


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """A pointer to elements of the type of `like`. It costs far less per call than a NumPy view of a tensor."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(types.intp, like), generate


@intrinsic
def advance(_: Any, elements: Any, count: Any) -> Any:
    """A pointer `count` elements on. Here and in `load`, a number stands for a pointer to endless copies of it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return args[0] if elements == types.float32 else builder.gep(args[0], args[1:])

    return elements(elements, types.intp), generate


@intrinsic(prefer_literal=True)
def stack_floats(_: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = cgutils.alloca_once(builder, _FLOAT32, count.literal_value)
        floats.align = 64
        return floats

    return types.CPointer(types.float32)(count), generate


def _tagged(builder: Any, access: Any, memory: str) -> Any:
    """Tell LLVM that accesses with different tags never overlap."""
    node, zero = builder.module.add_metadata, ir.IntType(64)(0)
    kind = node([memory, node(["quantlib"]), zero])
    access.set_metadata("tbaa", node([kind, kind, zero]))
    return access


@intrinsic
def load(_: Any, elements: Any, index: Any) -> Any:
    """elements[index], with a promise that `store` leaves it alone, which spares each loop a check for overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if elements == types.float32:
            return args[0]
        return _tagged(builder, builder.load(builder.gep(args[0], args[1:])), "input")

    return getattr(elements, "dtype", elements)(elements, types.intp), generate


@intrinsic
def store(_: Any, elements: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _tagged(builder, builder.store(args[2], builder.gep(args[0], args[1:2])), "result")

    return types.void(elements, types.intp, elements.dtype), generate


def _shaped(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def _widened(builder: Any, x: Any, stored: Any) -> Any:
    floats, integers = _shaped(_FLOAT32, x), _shaped(_INT32, x)
    if stored == types.int16:
        return builder.fpext(builder.bitcast(x, _shaped(ir.HalfType(), x)), floats)
    if stored == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(x, integers), integers(16)), floats)
    return x


@intrinsic
def widen(_: Any, stored: Any) -> Any:
    """To float32. Numba has no 16-bit floats on the CPU: int16 stands for float16, and uint16 for bfloat16."""
    return types.float32(stored), lambda context, builder, signature, args: _widened(builder, args[0], stored)


@intrinsic
def narrow(_: Any, x: Any, like: Any) -> Any:
    """The inverse of `widen`, with ties to even."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if like == types.int16:
            return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))
        if like == types.uint16:
            # A NaN survives the carry: it came from bfloat16, so its low half is small.
            bits = builder.bitcast(args[0], _INT32)
            is_odd = builder.and_(builder.lshr(bits, _INT32(16)), _INT32(1))
            rounded = builder.add(builder.add(bits, _INT32(0x7FFF)), is_odd)
            return builder.trunc(builder.lshr(rounded, _INT32(16)), ir.IntType(16))
        return args[0]

    return like(types.float32, like), generate


def _splat(builder: Any, x: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(x.type, lanes)(None), x, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, lanes)(None))


# LLVM does not vectorise loops as short as a block, so these two are written as vectors, of len(lanes) elements.


@intrinsic
def largest_magnitude(_: Any, elements: Any, count: Any, lanes: Any) -> Any:
    """The bits of the largest magnitude among the first `count` elements, where NaN exceeds Inf."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored, integers = (ir.VectorType(kind, len(lanes)) for kind in (args[0].type.pointee, _INT32))
        wanted = builder.icmp_signed("<", integers(list(range(len(lanes)))), _splat(builder, args[1], len(lanes)))
        name = f"masked.load.v{len(lanes)}{stored.element.intrinsic_name}.p0"
        loaded = _call(builder, name, stored, args[0], _INT32(1), wanted, stored(None))
        bits = builder.bitcast(_widened(builder, loaded, elements.dtype), integers)
        return _call(
            builder, f"vector.reduce.smax.v{len(lanes)}i32", _INT32, builder.and_(bits, integers(MAGNITUDE_BITS))
        )

    return types.int32(elements, types.int32, lanes), generate


@intrinsic
def fill(_: Any, floats: Any, value: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _splat(builder, args[1], len(lanes))
        builder.store(vector, builder.bitcast(args[0], vector.type.as_pointer()), align=4)

    return types.void(floats, types.float32, lanes), generate


# Numba takes seconds to compile each parallel loop. With these two, one such loop runs every kernel.


@intrinsic
def defer(typing: Any, function: Any, memory: Any, arguments: Any) -> Any:
    """Save `arguments` in TASK_BYTES at `memory`, and return a task for `run_task` that calls `function` on them."""
    call = typing.resolve_function_type(function, (types.intp, types.intp, *arguments), {})

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        assert context.get_abi_sizeof(args[2].type) <= TASK_BYTES
        saved, convention = args[2].type.as_pointer(), context.call_conv
        builder.store(args[2], builder.inttoptr(args[1], saved))
        task = ir.Function(builder.module, convention.get_function_type(types.intp, [types.intp] * 3), "task")
        task.linkage = "internal"
        body = ir.IRBuilder(task.append_basic_block())
        start, stop, address = convention.get_arguments(task)
        loaded = cgutils.unpack_tuple(body, body.load(body.inttoptr(address, saved)))
        result = context.get_function(function, call)(body, [start, stop, *loaded])
        convention.return_value(body, context.cast(body, result, call.return_type, types.intp))
        return builder.ptrtoint(task, cgutils.intp_t)

    return types.intp(function, types.intp, arguments), generate


@intrinsic
def run_task(_: Any, task: Any, start: Any, stop: Any, memory: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.call_conv.get_function_type(types.intp, [types.intp] * 3)
        # Numba's functions return through their first argument, and raise through their second.
        result, error = (cgutils.alloca_once(builder, slot.pointee) for slot in kind.args[:2])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [result, error, *args[1:]])
        return builder.load(result)

    return types.intp(*[types.intp] * 4), generate
