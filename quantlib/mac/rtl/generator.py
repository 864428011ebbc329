"""One cycle of the unit: decode, multiply, and sum into the next value of the accumulator.

Integers and floats share each multiplier, and in an aligned or a fixed-point sum they share the adders too.
"""

from functools import partial
from operator import or_
from typing import NamedTuple

from amaranth import Cat, Const, Mux, signed

from ...formats import Format
from . import floats
from .circuit import Bits, Circuit, balanced, when
from .decoders import Layout, decode, layout_of
from .design import Design, may_underflow, slot_bits


class Product(NamedTuple):
    whole: Bits  # of the significands: an integer's product itself
    sign: Bits
    exponent: Bits  # the sum of two, and 0 if the product is
    flags: Bits


class Lane(NamedTuple):
    formats: tuple[Format, ...]
    layout: Layout
    products: list[Product]

    @property
    def has_floats(self) -> bool:
        return any(not format.is_integer for format in self.formats)

    @property
    def integer_bits(self) -> int:
        """Of a signed product."""
        largest = max((int(max(own.max, -own.min)) for own in self.formats if own.is_integer), default=0)
        return (largest**2).bit_length() + 1

    @property
    def float_bits(self) -> int:
        """Of a product of significands, which has two before the point."""
        return 2 * self.layout.fraction_bits + 2


def _multiply(
    circuit: Circuit, formats: tuple[Format, ...], layout: Layout, name: str, **ports: Bits
) -> dict[str, Bits]:
    def operand(side: str) -> dict[str, Bits]:
        own = {key.removeprefix(side): value for key, value in ports.items() if key.startswith(side)}
        return circuit.part(name, lambda inner, **own: decode(inner, formats, layout, **own), **own)

    a, b = operand("a_"), operand("b_")
    sign, is_nonzero, is_infinite = a["sign"] ^ b["sign"], a["nonzero"] & b["nonzero"], a["infinite"] | b["infinite"]
    flags = floats.flags_of(sign, is_infinite, a["nan"] | b["nan"] | is_infinite & ~is_nonzero)
    exponent = a["exponent"] + b["exponent"]
    exponent = exponent if layout.in_steps else when(is_nonzero, exponent)
    return Product(a["significand"] * b["significand"], sign, exponent, flags)._asdict()


class Cycle:
    def __init__(self, circuit: Circuit, design: Design, **ports: Bits) -> None:
        self._circuit, self._design, self._unit, self._total = circuit, design, design.unit, ports["total"]
        self._lanes = [self._lane(number, ports) for number in range(len(design.lanes))]
        self._rounding = floats.Rounding(self._unit.mantissa_bits, self._unit.saturate, may_underflow(design.formats))
        integers = [own for own in design.formats if own.is_integer]
        self._is_integer = circuit.wire("is_integer", self._chosen(ports["a_format"], integers).any())

    def _chosen(self, select: Bits, formats: list[Format] | tuple[Format, ...]) -> Bits:
        """A bit for each. A design with one format has nothing to select."""
        every = self._design.formats
        return Cat(*(select == every.index(own) if len(every) > 1 else Const(1, 1) for own in formats))

    def _lane(self, number: int, ports: dict[str, Bits]) -> Lane:
        formats, width = self._design.lanes[number], self._unit.width
        layout = layout_of(formats, self._unit.summation == "fixed")
        chosen = {side: self._chosen(ports[f"{side}_format"], formats) for side in "ab"}
        is_used = chosen["a"].any() & chosen["b"].any() if number else Const(1, 1)
        selects = {f"{side}_chosen": self._circuit.wire("chosen", when(is_used, own)) for side, own in chosen.items()}
        build, products = partial(_multiply, formats=formats, layout=layout, name=f"mac_decoder{number}"), []
        for position in range(number * width, (number + 1) * width):
            slots = sorted({*map(slot_bits, formats)})
            codes = {f"{side}_code{bits}": ports[side].word_select(position, bits) for side in "ab" for bits in slots}
            products.append(Product(**self._circuit.part(f"mac_multiplier{number}", build, **selects, **codes)))
        return Lane(formats, layout, products)

    def next_total(self) -> Bits:
        if not self._design.floats:
            return self._integer_sum()
        return {"tree": self._in_tree, "aligned": self._aligned, "fixed": self._in_fixed_point}[self._unit.summation]()

    def _flags(self) -> Bits:
        return balanced([product.flags for lane in self._lanes for product in lane.products], or_)

    def _integer(self, lane: Lane, product: Product) -> Bits:
        own = self._circuit.wire("integer", product.whole, signed(lane.integer_bits))
        return when(self._is_integer, own) if self._design.floats else own

    def _magnitude(self, lane: Lane, product: Product) -> Bits:
        return when(~self._is_integer, product.whole[: lane.float_bits])

    def _integer_sum(self) -> Bits:
        terms = [self._integer(lane, product) for lane in self._lanes for product in lane.products]
        return self._as_integer(self._circuit.total([*terms, self._total.as_signed()]))

    def _as_integer(self, exact: Bits) -> Bits:
        bits = len(self._total)
        if not self._unit.saturate:
            return exact[:bits]
        fits = exact[bits - 1 :].all() | ~exact[bits - 1 :].any()
        return Mux(fits, exact[:bits], Cat((~exact[-1]).replicate(bits - 1), exact[-1]))

    def _in_fixed_point(self) -> Bits:
        bits, terms = self._design.sum_bits, []
        for lane in self._lanes:
            widest = min(max(self._unit.product_bits(own, own) for own in lane.formats), bits)
            for product in lane.products:
                whole = self._circuit.wire("signed", Mux(product.sign, -product.whole, product.whole))
                terms.append(self._circuit.wire("term", (whole << product.exponent).shift_right(2), signed(widest)))
        exact = self._circuit.total([*terms, self._total[:bits].as_signed()])
        return Cat(exact[:bits], self._total[bits:] | self._flags())

    def _in_tree(self) -> Bits:
        circuit, fp32, terms = self._circuit, self._rounding._replace(mantissa_bits=23), []
        for number, lane in enumerate(self._lanes):
            for product in lane.products if lane.has_floats else ():
                own = product._replace(whole=self._magnitude(lane, product))._asdict()
                rounding = fp32._replace(may_underflow=may_underflow(lane.formats))
                build = partial(_to_fp32, bias=lane.layout.bias, rounding=rounding)
                terms.append(circuit.part(f"mac_product{number}", build, **own)["z"])
        for first, second in self._unit.tree(len(terms) // self._unit.width):
            build = partial(floats.add, rounding=fp32)
            terms[first] = circuit.part("mac_fp32_adder", build, x=terms[first], y=terms[second])["z"]
        total = Cat(Const(0, 32 - len(self._total)), when(~self._is_integer, self._total))
        result = circuit.part(
            "mac_accumulating_adder", partial(floats.add, rounding=self._rounding), x=total, y=terms[0]
        )
        return Mux(self._is_integer, self._integer_sum(), result["z"])

    def _aligned(self) -> Bits:
        circuit, window = self._circuit, self._unit.window_bits
        total = floats.unpack(circuit, circuit.wire("held", when(~self._is_integer, self._total)))
        # Exponents are compared as FP32's fields, moved up so that none is negative.
        lift, tops = max(0, *(2 * lane.layout.bias - floats.BIAS for lane in self._lanes)), []
        offsets = [lift + floats.BIAS - 2 * lane.layout.bias for lane in self._lanes]
        for lane, offset in zip(self._lanes, offsets, strict=True):
            largest = circuit.largest([product.exponent for product in lane.products])
            tops.append(circuit.wire("lane_top", when(largest.any(), largest + offset)))
        own = circuit.wire("total_top", total.field + lift)
        top = circuit.largest([*tops, when(total.significand.any(), own)])

        def term(sign: Bits, magnitude: Bits, gap: Bits, integer: Bits) -> Bits:
            """In ones' complement: the sign is added as a carry."""
            placed = circuit.wire("placed", magnitude.shift_left(window - len(magnitude)), window)
            kept = floats.shifted_down(circuit, placed, circuit.wire("gap", gap.as_unsigned()))
            return circuit.wire("term", Cat(kept ^ sign.replicate(window), sign).as_signed() | integer)

        held = when(self._is_integer, self._total.as_signed()) if self._lanes[0].integer_bits > 1 else 0
        terms, signs = [term(total.sign, Cat(total.significand, Const(0, 1)), top - own, held)], [total.sign]
        for lane, offset in zip(self._lanes, offsets, strict=True):
            width = len(lane.products[0].exponent)
            above = circuit.wire("above", (top - offset).as_unsigned())
            # A gap this large leaves nothing of any product, so the subtractors need be no wider.
            limit = (1 << max(width, window.bit_length()) + 1) - 1
            near = circuit.wire("near", Mux(above > limit, limit, above), limit.bit_length())
            for product in lane.products:
                gap = (near - product.exponent)[: len(near)]
                magnitude = self._magnitude(lane, product) if lane.has_floats else Const(0, 2)
                terms.append(term(product.sign, magnitude, gap, self._integer(lane, product)))
                signs.append(product.sign)
        exact = circuit.total(terms, signs)
        bits = window + (len(terms) - 1).bit_length()
        of_floats = circuit.wire("of_floats", when(~self._is_integer, exact), signed(bits + 1))
        magnitude = circuit.wire("magnitude", abs(of_floats), bits)
        field = circuit.wire("field", top - (lift + window - 1 - bits))
        number = floats.rounded(circuit, of_floats[-1], magnitude, field, self._rounding)
        result = floats.with_flags(number, circuit.wire("flags", total.flags | self._flags()))
        return Mux(self._is_integer, self._as_integer(exact), result) if self._lanes[0].integer_bits > 1 else result


def _to_fp32(circuit: Circuit, bias: int, rounding: floats.Rounding, **fields: Bits) -> dict[str, Bits]:
    product = Product(**fields)
    field = circuit.wire("field", product.exponent - (2 * bias - floats.BIAS - 1))
    return {
        "z": floats.with_flags(floats.rounded(circuit, product.sign, product.whole, field, rounding), product.flags)
    }
