"""A user's own architecture, named by `model._target_`."""

import torch
from hydra.errors import InstantiationException
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, instantiate
from omegaconf import DictConfig
from PIL.Image import Image
from torch import Tensor, nn
from torchvision.transforms.v2 import functional

from ..errors import first_line
from ..settings import plain
from .checkpoints import Checkpoint
from .weights import load_weights, read_weights


def build(cfg: DictConfig, checkpoint: Checkpoint) -> nn.Module:
    call = {"_target_": cfg.model._target_, **(plain(cfg.model.get("args")) or {})}
    try:
        # Running the code that the user names is this setting's purpose, and no list could foresee what it builds.
        model = instantiate(call, _convert_="all", _execution_whitelist_=UNSAFE_DISABLE_EXECUTION_CHECKS)
    except InstantiationException as error:
        raise ValueError(f"Cannot build {cfg.model._target_}: {first_line(error.__cause__ or error)}") from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"{cfg.model._target_} returned a {type(model).__name__}, not an nn.Module.")
    load_weights(model, read_weights(checkpoint.path), checkpoint.path)
    return model


def preprocess(options: DictConfig, image: Image) -> Tensor:
    """Apply `model.image`."""
    x = functional.to_dtype(functional.pil_to_tensor(image), torch.float32, scale=True)
    if isinstance(options.size, int):
        x = functional.resize(x, [round(options.size / options.crop)], antialias=options.antialias)
        x = functional.center_crop(x, [options.size])
    elif options.size:
        x = functional.resize(x, list(options.size), antialias=options.antialias)
    return functional.normalize(x.flip(0) if options.bgr else x, list(options.mean), list(options.std))
