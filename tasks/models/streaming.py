"""A transformers model whose blocks stay in the checkpoint's files until each is needed."""

import logging
import tempfile
from typing import Any

import accelerate
import safetensors
import torch
import transformers
from torch import Tensor, nn

from quantlib.interception.modules import holder, join_names
from quantlib.sequential import Stages, blocks_of

from .. import allocator
from . import hf
from .checkpoints import Checkpoint


def skeleton(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The causal language model, with no memory behind its parameters."""
    config = hf.config_of(checkpoint)
    with accelerate.init_empty_weights():
        return hf.class_for(transformers.AutoModelForCausalLM, config, checkpoint)._from_config(config, dtype=dtype)


def can_stream(checkpoint: Checkpoint, model: Any) -> bool:
    return checkpoint.base is None and any(checkpoint.path.glob("*.safetensors")) and bool(blocks_of(model))


def stages_of(checkpoint: Checkpoint, empty: Any, device: torch.device) -> Stages:
    """Gives the skeleton all but its blocks' parameters."""
    allocator.favour_memory()
    blocks, scratch = blocks_of(empty), tempfile.TemporaryDirectory()
    stored = _offloaded(checkpoint, _outside(empty, "", blocks), blocks, scratch.name)
    types = {name: x.dtype for name, x in empty.state_dict().items()}

    def load(name: str, _: Any = scratch) -> Tensor:  # the scratch folder lasts as long as this function
        module, own = holder(stored, name)
        if (tensor := getattr(module, own)).is_meta:
            tensor = vars(module)["_hf_hook"].weights_map[own]
        return tensor.detach().to(device, types[name])

    inside = {name for block in blocks for name, _ in empty.get_submodule(block).named_parameters(block)}
    loaded: dict[int, nn.Parameter] = {}  # so that tied tensors stay one
    for name, tensor in stored.state_dict(keep_vars=True).items():
        if not isinstance(tensor, nn.Parameter):
            setattr(*holder(empty, name), load(name))
        elif name not in inside:
            loaded[id(tensor)] = loaded[id(tensor)] if id(tensor) in loaded else nn.Parameter(load(name))
            setattr(*holder(empty, name), loaded[id(tensor)])
    for parameter in (own for own in stored.parameters() if not own.is_meta):
        parameter.data = torch.empty(0)
    empty._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))
    empty.generation_config = stored.generation_config
    return Stages(empty.eval().requires_grad_(False), load)


def _offloaded(checkpoint: Checkpoint, resident: list[str], blocks: list[str], scratch: str) -> Any:
    """transformers' offloading knows each tensor's file and name. In the files' own type, it reads none yet."""
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    places = dict.fromkeys(resident, "cpu") | dict.fromkeys(blocks, "disk")
    kind = transformers.AutoModelForCausalLM
    return hf.build(kind, checkpoint, dtype=_stored_type(checkpoint), device_map=places, offload_folder=scratch)


def _stored_type(checkpoint: Checkpoint) -> torch.dtype:
    """The widest, since a configuration may name another."""
    names = set()
    for path in checkpoint.path.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            names |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return {("BF16",): torch.bfloat16, ("F16",): torch.float16}.get(tuple(names), torch.float32)


def _outside(module: Any, name: str, blocks: list[str]) -> list[str]:
    """The largest parts of a module that hold no block."""
    if not any(block.startswith(f"{name}.".lstrip(".")) for block in blocks):
        return [] if name in blocks else [name]
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    parts = (part for own, child in module.named_children() for part in _outside(child, join_names(name, own), blocks))
    return [*(join_names(name, own) for own, _ in tensors), *parts]
