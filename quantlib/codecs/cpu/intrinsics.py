"""What Numba's loops need and Numba lacks: raw memory, vector loops, and tasks for one shared parallel loop."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from .compiling import jit
from .lanes import LIKE, Elements, Lanes

TASK_BYTES = 256
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
loop, inlined = register_jitable(**_OPTIONS), register_jitable(forceinline=True, **_OPTIONS)
# Numba's disk cache only notices changes to this file, so the others' digest goes into each compiled loop's name.
_MODULES = ("../rule", "lanes", "elements", "searches", "blocks")
_SOURCES = b"".join((Path(__file__).parent / f"{name}.py").read_bytes() for name in _MODULES)


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """A pointer to elements of the type of `like`. It costs far less per call than a NumPy view of a tensor."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(types.intp, like), generate


@intrinsic
def advance(_: Any, elements: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], args[1:])

    return elements(elements, types.intp), generate


@intrinsic(prefer_literal=True)
def stack_floats(_: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = cgutils.alloca_once(builder, ir.FloatType(), count.literal_value)
        floats.align = 64
        return floats

    return types.CPointer(types.float32)(count), generate


def _as_seen(builder: Any, at: Any, width: int, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.CPointer):
        return Elements(builder, value, kind.dtype, at, width)
    if isinstance(kind, types.BaseTuple):
        return tuple(map(partial(_as_seen, builder, at, width), kind, cgutils.unpack_tuple(builder, value)))
    if isinstance(kind, types.Boolean | types.NoneType):
        return isinstance(kind, types.Boolean) or None
    return Lanes.filled(builder, value, width)


def in_vectors(*widths: int) -> Callable[[Callable[..., Lanes | None]], Any]:
    """Turn body(*arguments) into Numba's (count, *arguments), which covers `count` elements a vector at a time.

    The body runs while compiling: it sees a pointer as Elements, a number as Lanes, and a flag as True or None. It may
    return 32-bit integers, of which the caller gets the largest, unsigned. A run takes the first of `widths` that it
    fills, and its last vector overlaps the one before, so the body must bear being run twice on an element.
    """

    def compile_body(body: Callable[..., Lanes | None]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            count, done = args[0], builder.append_basic_block()
            result = cgutils.alloca_once_value(builder, ir.IntType(32)(0))
            for width in widths:
                with builder.if_then(builder.icmp_signed(">=", count, count.type(width))):
                    last = builder.sub(count, count.type(width))
                    largest = cgutils.alloca_once_value(builder, ir.VectorType(ir.IntType(32), min(width, 8))(None))
                    with cgutils.for_range_slice(builder, count.type(0), count, count.type(width)) as (at, _):
                        at = builder.select(builder.icmp_signed("<", at, last), at, last)
                        if (marks := body(*_as_seen(builder, at, width, signature.args[1], args[1]))) is not None:
                            earlier = Lanes(builder, builder.load(largest))
                            builder.store(marks.largest(earlier.width).maximum(earlier).value, largest)
                    builder.store(Lanes(builder, builder.load(largest)).largest(1).item(0), result)
                    builder.branch(done)
            builder.branch(done)
            builder.position_at_end(done)
            return builder.load(result)

        @intrinsic
        def run(_: Any, count: Any, *arguments: Any) -> Any:
            return types.uint32(types.intp, types.StarArgTuple.from_types(arguments)), generate

        return run

    return compile_body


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


@cache
def compiled(function: Callable[..., int], *kind: Any) -> Any:
    """Compile a `loop` of (start, stop, kind, ...) to one of (memory, stop, ...), with `kind` built in.

    With a `memory` of 0 it runs from 0 to `stop`. With the address of some scratch memory it returns a task for
    `run_in_parallel` instead. The disk cache's key holds `function` pickled, which is stable only while the
    function keeps its name in its module, so this cannot be a decorator.
    """
    digest = xxhash.xxh3_64_hexdigest(_SOURCES + repr(kind).encode())
    built_in = tuple(LIKE[own] if isinstance(own, torch.dtype) else own for own in kind)

    def run_or_defer(memory: int, stop: int, *arguments: Any) -> int:
        return defer(function, memory, (built_in, *arguments)) if memory else function(0, stop, built_in, *arguments)

    # Numba names cache files and symbols after this. Two processes that add to one index can mix up its entries.
    run_or_defer.__qualname__ = f"{function.__name__}_{digest}"
    return jit(no_cfunc_wrapper=True)(run_or_defer)


@jit(parallel=True)
def run_in_parallel(task: int, memory: int, threads: int, stop: int) -> int:
    """The largest of the threads' results."""
    share, largest = stop // threads + 1, 0
    for part in prange(threads):
        start = min(share * types.int64(part), stop)
        largest = max(largest, run_task(task, start, min(start + share, stop), memory))
    return largest
