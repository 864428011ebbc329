"""A quantized model as one safetensors file, with a byte per quantized weight."""

import json
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from . import blocks, codecs
from .files import atomic
from .folding import use_channels_last
from .formats import Format, get_format
from .modules import eager, light_copy
from .plan import Plan, Site
from .rewrite import owned_weights, plan_of, rebuild
from .rounding import matrix_scale, smoothed, unsmoothed

VERSION = 1
_E8M0_BIAS = 127


def _block_scales(codes: Tensor, format: Format, tensor_scale: float | Tensor | None) -> Tensor:
    if format.block_scale_format:
        return codecs.values_of(codes, format.block_scale_format, tensor_scale or 1.0)
    return torch.ldexp(torch.ones(codes.shape), codes.int() - _E8M0_BIAS)


def _block_scale_codes(rounded: Tensor, format: Format, tensor_scale: float | Tensor | None) -> Tensor:
    """Recover the scales from blocks that are on their grids, give or take the rounding of a float."""
    peaks = rounded.abs().amax(-1, keepdim=True)
    if scale_format := format.block_scale_format:
        # A block's peak is nearly always the largest element, but with a subnormal scale it can be any.
        elements = [value for value in format.finite_values[::-1] if value > 0]
        trials = [codecs.codes_of(peaks / top, scale_format, tensor_scale or 1.0).clamp(min=1) for top in elements]
    else:
        exponents = blocks.block_scales(rounded, format).frexp().exponent - 1 + _E8M0_BIAS
        trials = [(exponents + step).to(torch.uint8) for step in (0, 1)]
    codes, least = trials[0], torch.full_like(peaks, torch.inf)
    for trial in trials:
        scales = _block_scales(trial, format, tensor_scale)
        misfit = (codecs.values_of(codecs.codes_of(rounded, format, scales), format, scales) - rounded).abs()
        misfit = misfit.amax(-1, keepdim=True)
        is_better = misfit + 2**-10 * peaks < least
        codes, least = trial.where(is_better, codes), misfit.where(is_better, least)
    return codes


def pack(site: Site, matrix: Tensor) -> dict[str, Tensor]:
    """The codes of a quantized model's weight matrix."""
    assert site.weight is not None
    format, stored = get_format(site.weight.format), smoothed(matrix.detach().cpu(), site.smoothing).float()
    scale = matrix_scale(site.weight, stored)
    if format.block:
        split = blocks.split(stored, format, -1)
        scale_codes = _block_scale_codes(split, format, scale)
        codes = codecs.codes_of(split, format, _block_scales(scale_codes, format, scale))
        packed = {"codes": blocks.join(codes, stored.shape, -1), "block_scales": scale_codes}
    else:
        assert scale is not None
        packed = {"codes": codecs.codes_of(stored, format, scale)}
    if not _unpack(site, packed).to(matrix.dtype).equal(matrix.cpu()):
        raise ValueError(f"The weight of layer {site.layer!r} has left its {format.name} grid since it was quantized.")
    return packed


def _unpack(site: Site, packed: dict[str, Tensor]) -> Tensor:
    assert site.weight is not None
    format, codes = get_format(site.weight.format), packed["codes"]
    scale = matrix_scale(site.weight, codes)
    if format.block:
        scales = _block_scales(packed["block_scales"], format, scale)
        stored = blocks.join(codecs.values_of(blocks.split(codes, format, -1), format, scales), codes.shape, -1)
    else:
        assert scale is not None
        stored = codecs.values_of(codes, format, scale)
    return unsmoothed(stored, site.smoothing)


def save_quantized(quantized: nn.Module, path: str | Path) -> None:
    """Write the plan, the codes of each weight that it rounds, and the model's other tensors as they are."""
    plan = plan_of(quantized)
    data, tensors = plan.to_data()
    state, packed_types, numbers = quantized.state_dict(), {}, {id(site): n for n, site in enumerate(plan.sites)}
    for name, sites in owned_weights(plan).items():
        if state[name].dtype == torch.float64:
            raise ValueError("Codes decode to float32, so a float64 model cannot be packed.")
        if sum(site.place.weight_in(state[name]).numel() for site in sites) == state[name].numel():
            for site in sites:
                parts = pack(site, site.matrix_in(state[name]))
                tensors |= {f"sites.{numbers[id(site)]}.{part}": value for part, value in parts.items()}
            packed_types[name] = str(state.pop(name).dtype).removeprefix("torch.")
    first_names: dict[tuple[object, ...], str] = {}
    names = {
        name: first_names.setdefault((x.data_ptr(), x.shape, x.stride(), x.dtype), name) for name, x in state.items()
    }
    tensors |= {f"state.{name}": state[name] for name in names.values()}
    header = {"quantlib_packed": VERSION, "plan": data, "packed": packed_types, "state": names}
    copies = {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()}
    with atomic(Path(path)) as draft:
        draft.write_bytes(safetensors.torch.save(copies, {"quantlib": json.dumps(header)}))


def load_quantized(model: nn.Module, path: str | Path) -> nn.Module:
    """The saved model. `model` gives the architecture and the device; its own weights are not used or changed."""
    model = light_copy(eager(model))
    try:
        with safetensors.safe_open(path, "pt") as file:
            if "quantlib" not in (file.metadata() or {}):
                raise ValueError("save_quantized did not write it")
            header = json.loads(file.metadata()["quantlib"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["quantlib_packed"] != VERSION:
            raise ValueError(f"it has format version {header['quantlib_packed']}, and this release reads {VERSION}")
        plan = Plan.from_data(header["plan"], tensors)
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f"Cannot read the quantized model {path}: {error}") from error
    try:
        device = next(model.parameters()).device
        rebuild(model, plan, round_weights=False)
        state = {name: tensors[f"state.{first}"] for name, first in header["state"].items()}
        for name, dtype in header["packed"].items():
            state[name] = torch.empty(model.get_parameter(name).shape, dtype=getattr(torch, dtype))
        for number, site in enumerate(plan.sites):
            if site.owns_weight and site.place.parameter in header["packed"]:
                keys = {part: f"sites.{number}.{part}" for part in ("codes", "block_scales")}
                matrix = _unpack(site, {part: tensors[key] for part, key in keys.items() if key in tensors})
                if matrix.shape != site.matrix_in(state[site.place.parameter]).shape:
                    raise RuntimeError(f"layer {site.layer!r} has another shape")
                site.set_matrix(state[site.place.parameter], matrix)
        model.load_state_dict({name: x.to(device) for name, x in state.items()}, assign=True)
    except (AttributeError, RuntimeError, KeyError, StopIteration) as error:
        raise ValueError(f"{path} is for another architecture: {' '.join(str(error).split())[:200]}") from error
    if plan.channels_last:
        use_channels_last(model)
    return model
