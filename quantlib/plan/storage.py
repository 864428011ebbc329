"""Sites and weights as JSON data and named tensors. Formats go by their definitions, so a reader needs no registry."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from ..formats import Format
from . import packing
from .packing import StoredCodes
from .quantization import Quantization
from .sites import KINDS, Address, Option, Site
from .weights import QuantizedWeight


def _changed(record: Any) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    values = {field.name: (getattr(record, field.name), field.default) for field in fields(record) if field.init}
    return {
        name: value
        for name, (value, default) in values.items()
        if default is MISSING or isinstance(value, Tensor) or value != default
    }


class Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}  # each a Tensor, or StoredCodes
        self._keys: dict[Format, str] = {}

    def definitions(self) -> dict[str, Any]:
        return {key: format.to_data() for format, key in self._keys.items()}

    def _format(self, format: Format) -> str:
        if format not in self._keys:
            namesakes = sum(other.name == format.name for other in self._keys)
            self._keys[format] = f"{format.name}#{namesakes + 1}" if namesakes else format.name
        return self._keys[format]

    def _tensor(self, tensor: Tensor, name: str) -> dict[str, Any]:
        self.tensors[name] = tensor.cpu().contiguous()
        return {"tensor": name}

    def _codes(self, codes: Tensor | StoredCodes, format: Format, name: str) -> dict[str, Any]:
        self.tensors[name] = codes if isinstance(codes, StoredCodes) else packing.pack_bits(codes, format.bits)
        return {"tensor": name, "shape": [*codes.shape], "bits": format.bits}

    def _side(self, how: Quantization, site_name: str, side: str) -> dict[str, Any]:
        data = {"granularity": how.granularity} | _changed(how) | {"format": self._format(how.format)}
        if isinstance(how.scale_format, Format):
            data["scale_format"] = {"format": self._format(how.scale_format)}
        if isinstance(how.scale, Tensor):
            name = "block_scales" if how.group_size else f"{side}.scale"
            data["scale"] = self._tensor(packing.encode_scales(how), f"{site_name}.{name}")
        if isinstance(how.zero_point, Tensor):
            data["zero_point"] = self._codes(how.zero_point, how.format, f"{site_name}.zero_points")
        return data

    def site(self, site: Site, name: str) -> dict[str, Any]:
        data = _changed(site)
        for key, value in data.items():
            if isinstance(value, Quantization):
                data[key] = self._side(value, name, key)
            elif key == "codes" and site.weight:
                data[key] = self._codes(value, site.weight.format, f"{name}.codes")
            elif isinstance(value, Tensor):
                data[key] = self._tensor(value, f"{name}.{key}")
        options = {"options": [*map(_changed, site.options)]} if site.options else {}
        return data | {"address": _changed(site.address)} | options

    def sum(self, address: Address, how: Quantization) -> dict[str, Any]:
        return {"address": _changed(address), "output": self._side(how, "sums", "output")}

    def weight(self, weight: QuantizedWeight, name: str) -> dict[str, Any]:
        """Under its site's names, so that what the plan holds too is stored once."""
        codes = self._codes(weight.codes, weight.how.format, f"{name}.codes")
        return {"how": self._side(weight.how, name, "weight"), "codes": codes}


class Reader:
    def __init__(self, definitions: Mapping[str, Any], tensors: Mapping[str, Tensor | Path]) -> None:
        """In place of a site's codes there may be the path of their file."""
        self._formats = {key: Format.from_data(definition) for key, definition in definitions.items()}
        self._tensors = tensors

    def _value(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return tuple(data) if isinstance(data, list) else data
        if "format" in data:
            return self._formats[data["format"]]
        tensor = self._tensors[data["tensor"]]
        if isinstance(tensor, Path):
            return StoredCodes(tensor, data["tensor"], data["bits"], tuple(data["shape"]))
        return packing.unpack_bits(tensor, data["bits"], data["shape"]) if "bits" in data else tensor

    def _values(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._value(value) for key, value in data.items()}

    def _quantization(self, data: Mapping[str, Any]) -> Quantization:
        values = self._values(data)
        values["format"] = self._formats[data["format"]]
        if isinstance(stored := values.get("scale"), Tensor):
            scale_format = values.get("scale_format", Quantization.scale_format)
            values["scale"] = packing.decode_scales(stored, scale_format, values.get("tensor_scale"))
        return Quantization(**values)

    def site(self, data: Mapping[str, Any]) -> Site:
        sides = data.keys() & {"input", "weight", "output"}
        records: dict[str, Any] = {side: self._quantization(data[side]) for side in sides}
        records["address"] = Address(**self._values(data["address"]))
        records["options"] = tuple(Option(**option) for option in data.get("options", ()))
        if records["address"].kind not in KINDS:
            raise ValueError(f"no site is of the kind {records['address'].kind!r}")
        return Site(**records, **self._values({key: value for key, value in data.items() if key not in records}))

    def sum(self, data: Mapping[str, Any]) -> tuple[Address, Quantization]:
        return Address(**data["address"]), self._quantization(data["output"])

    def weight(self, data: Mapping[str, Any]) -> QuantizedWeight:
        return QuantizedWeight(self._quantization(data["how"]), self._value(data["codes"]))
