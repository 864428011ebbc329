"""A transformers model whose blocks stay in the checkpoint's files until each is needed."""

import tempfile
from typing import Any

import accelerate
import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from torch import Tensor

from quantlib.interception.modules import join_names
from quantlib.sequential import Stages, blocks_of

from . import hf
from .checkpoints import Checkpoint


def skeleton(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The causal language model, with no memory behind its parameters."""
    config = hf.config_of(checkpoint)
    with accelerate.init_empty_weights():
        return hf.class_for(transformers.AutoModelForCausalLM, config, checkpoint)._from_config(config, dtype=dtype)


def can_stream(checkpoint: Checkpoint, model: Any) -> bool:
    return checkpoint.base is None and any(checkpoint.path.glob("*.safetensors")) and bool(blocks_of(model))


def stages_of(checkpoint: Checkpoint, empty: Any, dtype: torch.dtype, device: torch.device) -> Stages:
    """transformers' offloading knows each tensor's file and name. It rewrites only those that it must convert."""
    blocks, scratch = blocks_of(empty), tempfile.TemporaryDirectory()
    places = dict.fromkeys(_outside(empty, "", blocks), "cpu") | dict.fromkeys(blocks, "disk")
    model = hf.build(
        transformers.AutoModelForCausalLM, checkpoint, dtype=dtype, device_map=places, offload_folder=scratch.name
    )
    sources = {}
    for name, module in model.named_modules():
        for own, parameter in module.named_parameters(recurse=False):
            if parameter.is_meta:
                sources[join_names(name, own)] = module._hf_hook.weights_map, own, parameter.dtype
    remove_hook_from_module(model, recurse=True)
    model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))

    def load(name: str, _: Any = scratch) -> Tensor:  # the scratch folder lasts as long as this function
        weights, own, dtype = sources[name]
        return weights[own].to(device, dtype)

    return Stages(model.eval().requires_grad_(False), load)


def _outside(module: Any, name: str, blocks: list[str]) -> list[str]:
    """The largest parts of a module that hold no block."""
    if not any(block.startswith(f"{name}.".lstrip(".")) for block in blocks):
        return [] if name in blocks else [name]
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    parts = (part for own, child in module.named_children() for part in _outside(child, join_names(name, own), blocks))
    return [*(join_names(name, own) for own, _ in tensors), *parts]
