"""Number formats as data: the step in each binade, the meaning of each code, and the tie rule."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Literal

from .errors import unknown

if TYPE_CHECKING:
    import torch

# What a minifloat does with its all-ones exponent.
TopExponent = Literal["unused", "ieee", "one_nan", "finite"]


@dataclass(frozen=True, eq=False)
class Format:
    """In the binade [2^e, 2^(e+1)) the step is max(2^(e - mantissa_bits), min_step), unless the format tapers."""

    name: str
    # The value of each code: a number, an infinity, NaN, or None where the code is unused.
    code_values: tuple[float | None, ...] = field(repr=False)
    mantissa_bits: int
    min_step: float
    is_integer: bool = False
    # One mantissa bit is lost where |e| reaches this power of two, and another each time |e| doubles.
    taper: int = 0
    ties_away: bool = False
    # Magnitudes below this become 0 before any rounding.
    flush_below: float = 0.0
    # Where MinMax puts a tensor's largest magnitude, if not at `max`.
    preferred_peak: float | None = None
    # How many neighbours share a scale of their own, which is a power of two unless it has a format.
    block: int = 0
    block_scale_format: Format | None = None

    def __hash__(self) -> int:
        # Every call of a kernel looks its format up, and a string keeps its hash.
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and self._definition == other._definition

    @cached_property
    def _definition(self) -> str:
        """As text, in which NaN equals NaN."""
        return repr([getattr(self, attribute.name) for attribute in fields(self)])

    @property
    def bits(self) -> int:
        return len(self.code_values).bit_length() - 1

    @cached_property
    def finite_values(self) -> tuple[float, ...]:
        return tuple(sorted({value + 0.0 for value in self.code_values if value is not None and math.isfinite(value)}))

    @property
    def max(self) -> float:
        return self.finite_values[-1]

    @property
    def min(self) -> float:
        return self.finite_values[0]

    @property
    def target(self) -> float:
        """The value to which a scale rule maps the top of a tensor's range."""
        return self.preferred_peak or self.max

    def values(self) -> torch.Tensor:
        """Every distinct finite value, ascending, in float32."""
        import torch

        return torch.tensor(self.finite_values, dtype=torch.float32)


def integer(name: str, bits: int, *, signed: bool = True, step: float = 1.0) -> Format:
    """Two's complement. The most negative code is unused, which keeps the range symmetric."""
    half = 2 ** (bits - 1)
    levels = [*range(half), None, *range(1 - half, 0)] if signed else range(2 * half)
    values = tuple(None if level is None else level * step for level in levels)
    return Format(name, values, mantissa_bits=bits, min_step=step, is_integer=True)


def minifloat(name: str, exponent_bits: int, mantissa_bits: int, top: TopExponent = "unused") -> Format:
    """Sign, biased exponent and mantissa, with subnormals."""
    per_binade = 2**mantissa_bits
    min_step = 2.0 ** (2 - 2 ** (exponent_bits - 1) - mantissa_bits)
    positive: list[float | None] = [mantissa * min_step for mantissa in range(per_binade)]
    for binade in range(2**exponent_bits - 1):
        positive += [(per_binade + mantissa) * min_step * 2**binade for mantissa in range(per_binade)]
    reserved: list[float | None] = {
        "unused": [None] * per_binade,
        "ieee": [math.inf] + [math.nan] * (per_binade - 1),
        "one_nan": [math.nan],
        "finite": [],
    }[top]  # type: ignore[assignment]
    positive[len(positive) - len(reserved) :] = reserved
    negative = [None if value is None else -value for value in positive]
    return Format(name, (*positive, *negative), mantissa_bits, min_step)


def without_subnormals(base: Format) -> Format:
    smallest_normal = base.min_step * 2**base.mantissa_bits
    values = tuple(None if value and abs(value) < smallest_normal else value for value in base.code_values)
    return replace(base, name=f"{base.name}_nosub", code_values=values, flush_below=smallest_normal)


def _hifloat8_magnitude(code: int) -> float:
    digits = f"{code:07b}"
    for dot, exponent_bits in (("11", 4), ("10", 3), ("01", 2), ("001", 1), ("0001", 0)):
        if digits.startswith(dot):
            exponent, mantissa = digits[len(dot) :][:exponent_bits], digits[len(dot) + exponent_bits :]
            power = int("1" + exponent[1:], 2) * (-1 if exponent[0] == "1" else 1) if exponent else 0
            return int("1" + mantissa, 2) * 2.0 ** (power - len(mantissa))
    return 2.0 ** (code - 23) if code else 0.0


def _hifloat8() -> Format:
    positive = [math.inf if code == 0x6F else _hifloat8_magnitude(code) for code in range(128)]
    values = (*positive, math.nan, *(-value for value in positive[1:]))
    # 16 is where the 3-bit mantissas end.
    return Format("hif8", values, 3, 2.0**-22, taper=4, ties_away=True, preferred_peak=16.0)


# name: (exponent bits, mantissa bits, use of the all-ones exponent)
_MINIFLOATS: dict[str, tuple[int, int, TopExponent]] = {
    **{f"e{e}m{m}": (e, m, "unused") for e in range(1, 8) for m in range(8 - e) if (e, m) != (1, 0)},
    "e5m2_ieee": (5, 2, "ieee"),
    "e4m3_ieee": (4, 3, "ieee"),
    "e4m3fn": (4, 3, "one_nan"),
    "e3m2fn": (3, 2, "finite"),
    "e2m3fn": (2, 3, "finite"),
    "e2m1fn": (2, 1, "finite"),
    "e1m2fn": (1, 2, "finite"),
    "e3m0fn": (3, 0, "finite"),
}
_OTHERS: dict[str, Callable[[], Format]] = {
    "int8": lambda: integer("int8", 8),
    "int6": lambda: integer("int6", 6),
    "int4": lambda: integer("int4", 4),
    "uint8": lambda: integer("uint8", 8, signed=False),
    "hif8": _hifloat8,
    "mxfp8": lambda: replace(get_format("e4m3fn"), name="mxfp8", block=32),
    "mxfp6": lambda: replace(get_format("e2m3fn"), name="mxfp6", block=32),
    "mxfp4": lambda: replace(get_format("e2m1fn"), name="mxfp4", block=32),
    "mxint8": lambda: replace(integer("mxint8", 8, step=2.0**-6), block=32),
    "nvfp4": lambda: replace(
        get_format("e2m1fn"), name="nvfp4", block=16, block_scale_format=get_format("e4m3fn"), preferred_peak=448.0 * 6
    ),
}
# With one exponent bit and its top value unused, only subnormals exist.
_WITH_NORMALS = [name for name, (exponent_bits, _, top) in _MINIFLOATS.items() if (exponent_bits, top) != (1, "unused")]
FORMAT_NAMES = (*_OTHERS, *_MINIFLOATS, *(f"{name}_nosub" for name in _WITH_NORMALS))


@cache
def _named(name: str) -> Format:
    if name not in FORMAT_NAMES:
        raise unknown("format", name, FORMAT_NAMES)
    if name.endswith("_nosub"):
        return without_subnormals(_named(name.removesuffix("_nosub")))
    return _OTHERS[name]() if name in _OTHERS else minifloat(name, *_MINIFLOATS[name])


def get_format(format: str | Format) -> Format:
    """Look up a name from `FORMAT_NAMES`, in any letter case. A Format is returned as it is."""
    return format if isinstance(format, Format) else _named(str(format).lower())
