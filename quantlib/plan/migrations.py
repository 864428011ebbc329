"""Bring what earlier releases stored up to today's format."""

from collections.abc import Mapping
from typing import Any

from ..formats import Format, get_format

VERSION = 2


def _known(version: Any) -> int:
    if version not in range(1, VERSION + 1):
        raise ValueError(f"it has format version {version}, and this release reads up to {VERSION}")
    return version


def migrated(plan: Mapping[str, Any]) -> Mapping[str, Any]:
    return _plan_from_version_1(plan) if _known(plan["quantlib_plan"]) == 1 else plan


def _plan_from_version_1(plan: Mapping[str, Any]) -> dict[str, Any]:
    """It named built-in formats, and left each side's granularity to follow from its format and its scale."""
    formats: dict[str, Any] = {}

    def key_of(format: Format) -> str:
        formats[format.name] = format.to_data()
        return format.name

    def side(old: Mapping[str, Any]) -> dict[str, Any]:
        format, scale = get_format(old["format"]), old["scale"]
        if not format.block:
            granularity = {type(None): "token", dict: "channel"}.get(type(scale), "tensor")
            return {"format": key_of(format), "granularity": granularity, "scale": scale}
        blocks = {"format": key_of(format.element), "granularity": "group", "group_size": format.block}
        if format.block_scale_format is None:
            return blocks | {"scale_format": "e8m0"}
        return blocks | {"scale_format": {"format": key_of(format.block_scale_format)}, "tensor_scale": scale}

    def site(old: Mapping[str, Any]) -> dict[str, Any]:
        new = {key: side(value) if key in ("input", "weight") else value for key, value in old.items()}
        new["address"] = new.pop("place")
        return new

    sites = [*map(site, plan["sites"])]
    return {**plan, "quantlib_plan": 2, "sites": sites, "formats": formats}


def migrated_model(header: Mapping[str, Any]) -> Mapping[str, Any]:
    """The header of a packed model."""
    return _model_from_version_1(header) if _known(header["quantlib_packed"]) == 1 else header


def _model_from_version_1(header: Mapping[str, Any]) -> dict[str, Any]:
    """It held a byte per code, and did not list its weights."""
    plan, weights = migrated(header["plan"]), {}
    for number, site in enumerate(plan["sites"]):
        if site["owns_weight"] and site["address"].get("parameter") in header["packed"]:
            how = site["weight"]
            if how["granularity"] == "group":
                how = how | {"scale": {"tensor": f"sites.{number}.block_scales"}}
            weights[site["layer"]] = {"how": how, "codes": {"tensor": f"sites.{number}.codes"}}
    return {**header, "quantlib_packed": 2, "plan": plan, "weights": weights, "formats": plan["formats"], "extra": {}}
