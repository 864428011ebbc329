"""A plan: the format and scale of each site, and all else that turns one float model into its quantized form."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import xxhash
from torch import Tensor

from ..files import atomic, write_text
from ..recipes import several
from . import storage
from .migrations import VERSION, migrated
from .packing import in_memory
from .quantization import Quantization, name_of
from .sites import Address, Site

if TYPE_CHECKING:
    import pandas as pd

_FILE_BYTES = 1 << 27
READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, safetensors.SafetensorError)


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    recipe: Mapping[str, Any]
    fingerprint: str  # of the float model's weights
    sites: tuple[Site, ...]
    sums: Mapping[Address, Quantization] = field(default_factory=dict)  # the additions whose result is rounded
    skipped: Mapping[str, str] = field(default_factory=dict)  # layer: why it stays in float
    folds: Mapping[str, str] = field(default_factory=dict)  # convolution: the BatchNorm that it absorbs
    channels_last: bool = False
    samples: int = 0
    total_macs: float = 0.0  # per sample, in float or not

    @property
    def mac_share(self) -> float:
        """The share of the model's multiply-accumulates that is quantized. NaN if no batch was seen."""
        return sum(site.macs for site in self.sites) / self.total_macs if self.total_macs else math.nan

    @property
    def bits(self) -> float:
        """Stored bits per quantized weight, scales and zero points included. NaN if the plan knows of none."""
        weights = sum(site.weights for site in self.sites if site.weight)
        return sum(site.stored_bits for site in self.sites) / weights if weights else math.nan

    def __repr__(self) -> str:
        share = f", {self.mac_share:.1%} of MACs" if self.total_macs else ""
        return f"Plan({self.recipe['name']}: {len(self.sites)} sites{share}; {len(self.skipped)} left in float)"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        (own, own_tensors), (theirs, their_tensors) = self.to_data(), other.to_data()
        return own == theirs and all(
            in_memory(x).equal(in_memory(their_tensors[name])) for name, x in own_tensors.items()
        )

    def gives_same_model(self, other: "Plan") -> bool:
        """Equality, apart from how each plan was arrived at."""

        def bare(plan: Plan) -> Plan:
            return replace(plan, recipe={}, sites=tuple(replace(site, options=()) for site in plan.sites))

        return bare(self) == bare(other)

    def to_frame(self) -> "pd.DataFrame":
        """A row per quantized site. A per-channel scale is an array, and one found at run time is NaN."""
        import pandas as pd

        rows = [
            {
                "layer": site.layer,
                "input_format": name_of(site.input),
                "input_scale": _shown_scale(site.input),
                "weight_format": None if site.address.kind == "activation" else name_of(site.weight),
                "weight_scale": _shown_scale(site.weight),
                "kind": site.address.kind,
                "macs": site.macs,
                "bits": site.stored_bits / site.weights if site.stored_bits else math.nan,
            }
            for site in self.sites
        ]
        columns = ["layer", "input_format", "input_scale", "weight_format", "weight_scale", "kind", "macs", "bits"]
        return pd.DataFrame(rows, columns=columns)

    def options(self) -> "pd.DataFrame":
        """A row per pair of formats that competed for a site, with its error."""
        import pandas as pd

        rows = [{"layer": site.layer, **asdict(option)} for site in self.sites for option in site.options]
        return pd.DataFrame(rows, columns=["layer", "input", "weight", "error", "bits", "is_estimate"])

    def to_data(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON data, and the tensors that it names."""
        writer = storage.Writer()
        sites = [writer.site(site, f"sites.{number}") for number, site in enumerate(self.sites)]
        sums = [writer.sum(*entry) for entry in self.sums.items()]
        header = {"quantlib_plan": VERSION, "mac_share": self.mac_share if self.total_macs else None}
        return header | vars(self) | {"sites": sites, "sums": sums, "formats": writer.definitions()}, writer.tensors

    @classmethod
    def from_data(cls, data: Mapping[str, Any], tensors: Mapping[str, Tensor | Path]) -> "Plan":
        data = migrated(data)
        reader = storage.Reader(data["formats"], tensors)
        own = {key: value for key, value in data.items() if key in cls.__dataclass_fields__}
        own["sites"] = tuple(map(reader.site, data["sites"]))
        own["sums"] = dict(map(reader.sum, data.get("sums", ())))
        return cls(**own)

    def save(self, path: str | Path) -> None:
        """Write JSON. Tensors go to safetensors files beside it, named by content so that no save spoils another."""
        path, (data, tensors), filenames = Path(path), self.to_data(), []
        for names in _shards(tensors):
            content = safetensors.torch.save({name: in_memory(tensors[name]) for name in names})
            filenames.append(f"{path.stem}.{xxhash.xxh3_64_hexdigest(content)}.safetensors")
            with atomic(path.with_name(filenames[-1])) as draft:
                draft.write_bytes(content)
        if filenames:
            data["tensors"] = filenames if len(filenames) > 1 else filenames[0]
        write_text(path, json.dumps(data, indent=1, ensure_ascii=False) + "\n")

    @classmethod
    def load(cls, path: str | Path, *, lazily: bool = False) -> "Plan":
        """`lazily` leaves GPTQ's codes in their files, which must then stay, until each is needed."""
        path = Path(path)
        try:
            data = json.loads(path.read_text(encoding="utf-8-sig"))
            files = [path.with_name(filename).absolute() for filename in several(data.get("tensors", ()))]
            is_lazy = lazily and data["quantlib_plan"] == VERSION
            return cls.from_data(data, {name: x for file in files for name, x in _read(file, is_lazy)})
        except READ_ERRORS as error:
            cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"Cannot read the plan {path}: {cause}") from error


def _shards(tensors: Mapping[str, Any]) -> list[list[str]]:
    shards, size = list[list[str]](), 0
    for name, tensor in tensors.items():
        if not shards or size > _FILE_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append(name)
        size += tensor.nbytes
    return shards


def _read(file: Path, lazily: bool) -> Iterator[tuple[str, Tensor | Path]]:
    with safetensors.safe_open(file, "pt") as opened:
        for name in opened.keys():  # noqa: SIM118
            yield name, file if lazily and name.endswith(".codes") else opened.get_tensor(name).clone()


def _shown_scale(side: Quantization | None) -> Any:
    if side is None:
        return math.nan
    scale = side.tensor_scale if side.granularity == "group" else side.scale
    if scale is None:
        return math.nan
    return scale.cpu().numpy() if isinstance(scale, Tensor) else scale
