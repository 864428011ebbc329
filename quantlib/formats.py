"""Number formats as data: the step in each binade, the meaning of each code, and the tie rule."""

from __future__ import annotations

import json
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from .errors import unknown

if TYPE_CHECKING:
    import torch

# What a minifloat does with its all-ones exponent. "fnuz" is finite, with NaN in place of -0.
TopExponent = Literal["unused", "ieee", "one_nan", "finite", "fnuz"]
_MAX_BITS = 17
_MAX_TABLE_SIZE = 256
# Inside this range the rounding rule's float32 arithmetic neither overflows nor loses a step.
_RULE_RANGE = (2.0**-100, 2.0**100)


@dataclass(frozen=True, eq=False)
class Format:
    """Which numbers exist, and the code of each.

    `code_values` is the definition. The next five fields describe its spacing, which lets the kernels round by
    arithmetic: in the binade [2^e, 2^(e+1)) the step is max(2^(e - mantissa_bits), min_step), unless the format
    tapers. Where they do not describe it, rounding searches the values instead.
    """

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
    # Its power of two goes up where a block's amax has a mantissa of 1.75 or more, as compressed-tensors has it.
    block_rounds_up: bool = False
    # All of the above as text, in which NaN equals NaN.
    definition: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "code_values", tuple(self.code_values))
        if len(self.finite_values) < 2:
            raise ValueError(f"{self.name} needs at least two finite values.")
        if not isinstance(self.block, int) or self.block < 0:
            raise ValueError(f"{self.name}'s block must be a number of elements, not {self.block!r}.")
        if self.block_scale_format and not self.block_scale_format.follows_rule:
            raise ValueError(f"{self.name}'s block scales must be minifloats, not {self.block_scale_format.name}.")
        object.__setattr__(self, "definition", json.dumps(self.to_data()))

    @classmethod
    def from_values(cls, name: str, values: Iterable[float]) -> Format:
        """A format whose code i stands for values[i], in float32."""
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ValueError(f"{name}'s values must be a list of numbers, not {values!r}.")
        table = [_as_float32(name, value) for value in values]
        if not 2 <= len(table) <= _MAX_TABLE_SIZE:
            raise ValueError(f"{name} needs from 2 to {_MAX_TABLE_SIZE} values, not {len(table)}.")
        if repeated := [value for value in table if table.count(value) > 1]:
            raise ValueError(f"{name} has the value {repeated[0]:g} more than once.")
        if max(table) <= 0:
            raise ValueError(f"{name} needs a positive value, for a scale to map a tensor's amax to.")
        unused = 2 ** (len(table) - 1).bit_length() - len(table)
        smallest = min(abs(value) for value in table if value)
        return cls(name, (*table, *[None] * unused), mantissa_bits=0, min_step=smallest)

    def __str__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        # Every call of a kernel looks its format up, and a string keeps its hash.
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Format) and self.definition == other.definition)

    def to_data(self) -> dict[str, Any]:
        """The whole definition, as JSON data."""
        data = {attribute.name: getattr(self, attribute.name) for attribute in fields(self) if attribute.init}
        data["code_values"] = " ".join("unused" if value is None else repr(float(value)) for value in self.code_values)
        data["block_scale_format"] = self.block_scale_format and self.block_scale_format.to_data()
        return {key: value for key, value in data.items() if value != getattr(Format, key, None)}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Format:
        values = [None if word == "unused" else float(word) for word in data["code_values"].split()]
        scale_format = data.get("block_scale_format") and cls.from_data(data["block_scale_format"])
        return cls(**{**data, "code_values": values, "block_scale_format": scale_format})

    @property
    def unique_name(self) -> str:
        """A user's own has a checksum of its definition too, so that a stored result cannot outlive an edit."""
        is_built_in = self.name in FORMAT_NAMES and self == _named(self.name)
        return self.name if is_built_in else f"{self.name}#{zlib.crc32(self.definition.encode()):08x}"

    @property
    def bits(self) -> int:
        return (len(self.code_values) - 1).bit_length()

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

    @cached_property
    def element(self) -> Format:
        """The format of a block's elements. Any other format is its own."""
        if not self.block:
            return self
        element = replace(self, block=0, block_scale_format=None, block_rounds_up=False, preferred_peak=None)
        twins = (twin for twin in map(_named, _BLOCK_ELEMENTS) if replace(element, name=twin.name) == twin)
        return next(twins, element)

    def step_at(self, magnitude: float) -> float:
        """The distance to the next larger magnitude, as the spacing fields have it."""
        if self.is_integer or not magnitude:
            return self.min_step
        exponent = math.frexp(magnitude)[1] - 1
        lost_bits = (abs(exponent) // self.taper).bit_length() if self.taper else 0
        return max(2.0 ** (exponent - self.mantissa_bits + lost_bits), self.min_step)

    @cached_property
    def follows_rule(self) -> bool:
        """Whether the spacing fields give exactly the finite values."""
        is_in_range = _RULE_RANGE[0] <= self.min_step and max(self.max, -self.min) <= _RULE_RANGE[1]
        if not is_in_range or math.frexp(self.min_step)[0] != 0.5 or 0 not in self.finite_values:
            return False
        gaps = (sorted(map(abs, neighbours)) for neighbours in pairwise(self.finite_values))
        first = self.flush_below or self.min_step
        return all(upper == (lower + self.step_at(lower) if lower else first) for lower, upper in gaps)

    @cached_property
    def has_plain_codes(self) -> bool:
        """Whether the codes are two's complement, or sign, exponent and mantissa, so that they can be computed."""
        if not self.follows_rule or self.taper or self.min not in (0, -self.max):
            return False
        if self.is_integer:
            return self.code_values == _integer_values(self.bits, self.min < 0, self.min_step)
        magnitudes = _minifloat_magnitudes(len(self.code_values) // 2, self.mantissa_bits, self.min_step)
        plain = [*magnitudes, *(-magnitude for magnitude in magnitudes)]
        finite = set(self.finite_values)
        expected = [usual if usual in finite else None for usual in plain]
        return self.min < 0 and expected == [own if own in finite else None for own in self.code_values]

    def values(self) -> torch.Tensor:
        """Every distinct finite value, ascending, in float32."""
        import torch

        return torch.tensor(self.finite_values, dtype=torch.float32)


def _as_float32(name: str, value: Any) -> float:
    try:
        (rounded,) = struct.unpack("f", struct.pack("f", float(value)))
    except (TypeError, ValueError, OverflowError):
        rounded = math.nan
    if not math.isfinite(rounded):
        raise ValueError(f"{name}'s values must be finite numbers in float32, and {value!r} is not.")
    return rounded


def _check_width(name: str, bits: int) -> None:
    if not isinstance(bits, int) or not 1 <= bits <= _MAX_BITS:
        raise ValueError(f"{name} must have from 1 to {_MAX_BITS} bits, not {bits!r}.")


def _integer_values(bits: int, signed: bool, step: float) -> tuple[float | None, ...]:
    half = 2 ** (bits - 1)
    levels = [*range(half), None, *range(1 - half, 0)] if signed else range(2 * half)
    return tuple(None if level is None else level * step for level in levels)


def integer(name: str, bits: int, *, signed: bool = True, step: float = 1.0) -> Format:
    """Two's complement. The most negative code is unused, which keeps the range symmetric."""
    _check_width(name, bits)
    if not isinstance(signed, bool) or not isinstance(step, int | float) or not 0 < step < math.inf:
        raise ValueError(f"{name}: signed must be true or false, and step a positive number.")
    return Format(name, _integer_values(bits, signed, step), mantissa_bits=bits, min_step=step, is_integer=True)


@cache
def with_every_code(format: Format) -> Format:
    """A signed integer format whose most negative code is used too. Any other format stays as it is."""
    if not (format.is_integer and format.has_plain_codes and format.min < 0):
        return format
    lowest = format.min - format.min_step
    return replace(format, code_values=tuple(lowest if value is None else value for value in format.code_values))


def _minifloat_magnitudes(count: int, mantissa_bits: int, min_step: float) -> list[float]:
    per_binade = 2**mantissa_bits
    fields = (divmod(code, per_binade) for code in range(count))
    return [
        (per_binade + mantissa) * min_step * 2 ** (exponent - 1) if exponent else mantissa * min_step
        for exponent, mantissa in fields
    ]


def minifloat(
    name: str, exponent_bits: int, mantissa_bits: int, top: TopExponent = "unused", bias: int | None = None
) -> Format:
    """Sign, biased exponent and mantissa, with subnormals. The bias is IEEE 754's unless it is given."""
    if {type(exponent_bits), type(mantissa_bits)} != {int} or not 1 <= exponent_bits <= 8 or mantissa_bits < 0:
        raise ValueError(f"{name} needs from 1 to 8 exponent bits, and 0 or more mantissa bits.")
    _check_width(name, 1 + exponent_bits + mantissa_bits)
    if top not in get_args(TopExponent):
        raise unknown("use of the top exponent", top, get_args(TopExponent))
    per_binade = 2**mantissa_bits
    if bias is None:
        bias = 2 ** (exponent_bits - 1) - 1
    elif type(bias) is not int or not 2**exponent_bits - 128 <= bias <= 150 - mantissa_bits:
        raise ValueError(f"{name}'s bias must be a whole number that keeps its values within float32, not {bias!r}.")
    min_step = 2.0 ** (1 - bias - mantissa_bits)
    reserved: list[float | None] = {
        "unused": [None] * per_binade,
        "ieee": [math.inf] + [math.nan] * (per_binade - 1),
        "one_nan": [math.nan],
        "finite": [],
        "fnuz": [],
    }[top]  # type: ignore[assignment]
    finite_codes = per_binade * 2**exponent_bits - len(reserved)
    positive = [*_minifloat_magnitudes(finite_codes, mantissa_bits, min_step), *reserved]
    negative = [None if value is None else -value for value in positive]
    if top == "fnuz":
        negative[0] = math.nan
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


def _posit8_magnitude(code: int) -> float:
    """A run of equal bits counts powers of 16. After the bit that ends it come two of exponent, then the mantissa."""
    digits = f"{code:07b}"
    run = len(digits) - len(digits.lstrip(digits[0]))
    rest = digits[run + 1 :].ljust(2, "0")
    power = 4 * (run - 1 if digits[0] == "1" else -run) + int(rest[:2], 2)
    return int("1" + rest[2:], 2) * 2.0 ** (power - len(rest[2:]))


def _posit8() -> Format:
    positive = [*map(_posit8_magnitude, range(1, 128))]
    values = (0.0, *positive, math.nan, *(-value for value in reversed(positive)))
    # As in HiFloat8, 16 is where the 3-bit mantissas end.
    return Format("posit8", values, mantissa_bits=0, min_step=positive[0], preferred_peak=16.0)


# Quantiles of a normal distribution (Dettmers et al., QLoRA, 2023).
_NF4 = """-1 -0.6961928 -0.52507305 -0.3949175 -0.28444138 -0.18477343 -0.091050036 0
0.0795803 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1"""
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
    **{f"int{bits}": partial(integer, f"int{bits}", bits) for bits in range(8, 1, -1)},
    **{f"uint{bits}": partial(integer, f"uint{bits}", bits, signed=False) for bits in range(8, 1, -1)},
    "hif8": _hifloat8,
    "e4m3fnuz": partial(minifloat, "e4m3fnuz", 4, 3, "fnuz", bias=8),
    "e5m2fnuz": partial(minifloat, "e5m2fnuz", 5, 2, "fnuz", bias=16),
    "nf4": lambda: Format.from_values("nf4", map(float, _NF4.split())),
    "posit8": _posit8,
    "mxfp8": lambda: replace(get_format("e4m3fn"), name="mxfp8", block=32),
    "mxfp6": lambda: replace(get_format("e2m3fn"), name="mxfp6", block=32),
    "mxfp4": lambda: replace(get_format("e2m1fn"), name="mxfp4", block=32),
    "mxint8": lambda: replace(integer("mxint8", 8, step=2.0**-6), block=32),
    "nvfp4": lambda: replace(
        get_format("e2m1fn"), name="nvfp4", block=16, block_scale_format=get_format("e4m3fn"), preferred_peak=448.0 * 6
    ),
}
BLOCK_FORMAT_NAMES = ("mxfp8", "mxfp6", "mxfp4", "mxint8", "nvfp4")
_BLOCK_ELEMENTS = ("e4m3fn", "e2m3fn", "e2m1fn")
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


def is_format_file(name: object) -> bool:
    return str(name).lower().endswith((".yaml", ".yml"))


def _read_format(path: Path) -> Format:
    """Its keys are the arguments of `Format.from_values`, `minifloat` or `integer`."""
    import yaml

    try:
        data = yaml.safe_load(path.expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the format in {path}: {' '.join(str(error).split())}") from error
    makers: dict[str, Any] = {"values": Format.from_values, "exponent_bits": minifloat, "bits": integer}
    data = {"name": path.stem} | {str(key).lower(): own for key, own in data.items()} if isinstance(data, dict) else {}
    if not (make := next((own for key, own in makers.items() if key in data), None)):
        raise ValueError(f"{path} defines no format: it needs values, or exponent_bits and mantissa_bits, or bits.")
    if (name := str(data.pop("name"))).lower() in FORMAT_NAMES:
        raise ValueError(f"{path}: {name} is a built-in format. Give yours another name.")
    try:
        return make(name, **data)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


def get_format(format: str | Path | Format) -> Format:
    """Look up a name from `FORMAT_NAMES`, in any letter case, or read a YAML file. A Format is returned as it is."""
    if isinstance(format, Format):
        return format
    return _read_format(Path(format)) if is_format_file(format) else _named(str(format).lower())
