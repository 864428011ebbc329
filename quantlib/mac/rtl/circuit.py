"""Combinational logic as functions of Amaranth's values. A part that repeats is generated once, as a module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from amaranth import Cat, Const, Instance, Module, Mux, Signal, Value
from amaranth.back import rtlil

Bits = Any  # an Amaranth value
Build = Callable[..., Mapping[str, Bits]]  # from a circuit and its inputs by name, to its outputs by name


class Part(NamedTuple):
    rtlil: str
    outputs: dict[str, Any]  # their shapes


class Circuit:
    def __init__(self, parts: dict[str, Part]) -> None:
        self.module, self.parts = Module(), parts

    def wire(self, name: str, value: Bits, shape: Any = None) -> Bits:
        signal = Signal(Value.cast(value).shape() if shape is None else shape, name=name)
        self.module.d.comb += signal.eq(value)
        return signal

    def part(self, name: str, build: Build, **inputs: Bits) -> dict[str, Bits]:
        """An instance. The first use of a name decides what it holds."""
        if name not in self.parts:
            define(self.parts, name, build, {key: value.shape() for key, value in inputs.items()})
        outputs = {key: Signal(shape, name=key) for key, shape in self.parts[name].outputs.items()}
        ports = [("i", *port) for port in inputs.items()] + [("o", *port) for port in outputs.items()]
        self.module.submodules += Instance(name, *ports)
        return outputs

    def largest(self, values: Sequence[Bits]) -> Bits:
        return balanced(values, lambda x, y: self.wire("larger", Mux(x > y, x, y)))

    def total(self, terms: Sequence[Bits], carries: Sequence[Bits] = ()) -> Bits:
        """Of signed terms and single bits. With each sign bit inverted, no term needs sign extension."""
        offset = sum(1 << (len(term) - 1) for term in terms)
        width = (2 * offset + len(carries)).bit_length()
        unsigned = [*(Cat(term[:-1], ~term[-1]) for term in terms), *carries, Const(-offset % (1 << width), width)]
        return self.wire("sum", balanced(unsigned, lambda x, y: x + y)[:width].as_signed())


def define(parts: dict[str, Part], name: str, build: Build, shapes: Mapping[str, Any]) -> None:
    inner, inputs = Circuit(parts), {key: Signal(shape, name=key) for key, shape in shapes.items()}
    outputs = {key: inner.wire(key, value) for key, value in build(inner, **inputs).items()}
    text = rtlil.convert(inner.module, name, ports=[*inputs.values(), *outputs.values()], emit_src=False)
    parts[name] = Part(text, {key: value.shape() for key, value in outputs.items()})


def balanced(values: Sequence[Bits], join: Callable[[Bits, Bits], Bits]) -> Bits:
    half = len(values) // 2
    return join(balanced(values[:half], join), balanced(values[half:], join)) if half else values[0]


def when(condition: Bits, value: Bits) -> Bits:
    """Zero otherwise, which also holds the logic behind it still."""
    return Mux(condition, value, Const(0, value.shape()))
