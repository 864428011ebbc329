"""A plan: the format and scale of each site, and all else that turns one float model into its quantized form."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from .files import atomic, write_text
from .formats import get_format
from .operations import from_matrix, to_matrix

if TYPE_CHECKING:
    import pandas as pd

VERSION = 1
_KINDS = ("linear", "conv", "conv_transpose", "product", "activation", "unseen")


@dataclass(frozen=True)
class Place:
    """How to recognise a site while the model runs: by its weight's parameter, or else by its turn in a module."""

    kind: str  # "unseen" is any use of a parameter that no batch has shown
    parameter: str | None = None
    rows: tuple[int, int] | None = None
    transposed: bool = False
    caller: str | None = None
    ordinal: int = 0
    is_stacked: bool = False  # the weight is one entry of the parameter, as with a mixture's experts

    def weight_in(self, parameter: Tensor) -> Tensor:
        part = parameter[slice(*self.rows)] if self.rows else parameter
        part = part[0] if self.is_stacked else part
        return part.t() if self.transposed else part


@dataclass(frozen=True, eq=False)
class Quantization:
    format: str
    # One for the tensor, one per output channel, or None for scales found as it runs: per block, or per token.
    scale: float | Tensor | None

    def __post_init__(self) -> None:
        get_format(self.format)
        if self.scale is not None:
            low, high = map(float, self.scale.aminmax()) if isinstance(self.scale, Tensor) else (self.scale, self.scale)
            if not 0 < low <= high < math.inf:
                raise ValueError(f"A scale must be positive and finite, not {high if low > 0 else low}.")

    @property
    def granularity(self) -> str:
        if block := get_format(self.format).block:
            return f"block of {block}"
        return "token" if self.scale is None else "output channel" if isinstance(self.scale, Tensor) else "tensor"


@dataclass(frozen=True, eq=False)
class Site:
    layer: str
    place: Place
    callers: tuple[str, ...]  # the modules that make the call
    owns_weight: bool  # nothing else reads it, so it can be rounded where it is stored
    macs: float  # per sample
    reduction: int  # products in each sum
    groups: int
    input: Quantization
    weight: Quantization | None = None
    seed: int | None = None  # for stochastic rounding
    offset: Tensor | None = None  # per input channel: the value that the code 0 stands for
    smoothing: Tensor | None = None  # per input channel: divides the input and multiplies the weight
    codes: Tensor | None = None  # of the weight matrix, where they are not the nearest ones
    bias_shift: Tensor | None = None

    def matrix_in(self, parameter: Tensor) -> Tensor:
        return to_matrix(self.place.weight_in(parameter), self.place.kind, self.groups)

    def set_matrix(self, parameter: Tensor, matrix: Tensor) -> None:
        weight = self.place.weight_in(parameter)
        weight.copy_(from_matrix(matrix, self.place.kind, weight.shape))


@dataclass(frozen=True, eq=False)
class Plan:
    recipe: Mapping[str, Any]
    fingerprint: str
    sites: tuple[Site, ...]
    skipped: Mapping[str, str] = field(default_factory=dict)  # layer: why it stays in float
    folds: Mapping[str, str] = field(default_factory=dict)  # convolution: the BatchNorm that it absorbs
    channels_last: bool = False
    samples: int = 0
    total_macs: float = 0.0  # per sample, in float or not

    @property
    def mac_share(self) -> float:
        """The share of the model's multiply-accumulates that is quantized. NaN if no batch was seen."""
        return sum(site.macs for site in self.sites) / self.total_macs if self.total_macs else math.nan

    def __repr__(self) -> str:
        share = f", {self.mac_share:.1%} of MACs" if self.total_macs else ""
        return f"Plan({self.recipe['name']}: {len(self.sites)} sites{share}; {len(self.skipped)} left in float)"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        (own, own_tensors), (theirs, their_tensors) = self.to_data(), other.to_data()
        return own == theirs and all(tensor.equal(their_tensors[name]) for name, tensor in own_tensors.items())

    def to_frame(self) -> "pd.DataFrame":
        """A row per quantized site. A per-channel scale is an array, and one found at run time is NaN."""
        import pandas as pd

        def scale(side: Quantization | None) -> Any:
            value = math.nan if side is None or side.scale is None else side.scale
            return value.cpu().numpy() if isinstance(value, Tensor) else value

        columns = ["layer", "input_format", "input_scale", "weight_format", "weight_scale", "kind", "macs"]
        rows = [
            (
                site.layer,
                site.input.format,
                scale(site.input),
                site.weight and site.weight.format,
                scale(site.weight),
                site.place.kind,
                site.macs,
            )
            for site in self.sites
        ]
        return pd.DataFrame(rows, columns=columns)

    def to_data(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON data, and the tensors that it names."""
        tensors: dict[str, Tensor] = {}

        def plain(value: Any, name: str) -> Any:
            if isinstance(value, Tensor):
                tensors[name] = value.cpu().contiguous()
                return {"tensor": name}
            if isinstance(value, Quantization):
                return {"format": value.format, "scale": plain(value.scale, f"{name}.scale"), "per": value.granularity}
            if isinstance(value, Place):
                return {key: item for key, item in asdict(value).items() if item != getattr(Place, key, None)}
            return value

        sites = [
            {key: plain(value, f"sites.{index}.{key}") for key, value in vars(site).items() if value is not None}
            for index, site in enumerate(self.sites)
        ]
        share = self.mac_share if self.total_macs else None
        rest = {key: value for key, value in vars(self).items() if key != "sites"}
        return {"quantlib_plan": VERSION, "mac_share": share, **rest, "sites": sites}, tensors

    @classmethod
    def from_data(cls, data: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Plan":
        if data["quantlib_plan"] != VERSION:
            raise ValueError(f"it has format version {data['quantlib_plan']}, and this release reads {VERSION}")

        def revive(key: str, value: Any) -> Any:
            if key in ("input", "weight"):
                return Quantization(value["format"], revive("scale", value["scale"]))
            if key == "place":
                if value["kind"] not in _KINDS:
                    raise ValueError(f"no site is of the kind {value['kind']!r}")
                return Place(**{name: revive(name, item) for name, item in value.items()})
            return (
                tensors[value["tensor"]]
                if isinstance(value, dict)
                else tuple(value)
                if isinstance(value, list)
                else value
            )

        sites = tuple(Site(**{key: revive(key, value) for key, value in site.items()}) for site in data["sites"])
        rest = {key: value for key, value in data.items() if key not in ("quantlib_plan", "mac_share", "tensors")}
        return replace(cls(**rest), sites=sites)

    def save(self, path: str | Path) -> None:
        """Write JSON. Tensors go to a safetensors file beside it, named by content so that no save spoils another."""
        path, (data, tensors) = Path(path), self.to_data()
        if tensors:
            content = safetensors.torch.save(tensors)
            data["tensors"] = f"{path.stem}.{xxhash.xxh3_64_hexdigest(content)}.safetensors"
            with atomic(path.with_name(data["tensors"])) as draft:
                draft.write_bytes(content)
        write_text(path, json.dumps(data, indent=1, ensure_ascii=False) + "\n")

    @classmethod
    def load(cls, path: str | Path) -> "Plan":
        path = Path(path)
        try:
            data = json.loads(path.read_text(encoding="utf-8-sig"))
            tensors: dict[str, torch.Tensor] = {}
            if "tensors" in data:
                tensors = safetensors.torch.load(path.with_name(data["tensors"]).read_bytes())
            return cls.from_data(data, tensors)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
            cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"Cannot read the plan {path}: {cause}") from error
