"""A quantized transformers model as a compressed-tensors checkpoint: a folder that `from_pretrained` loads."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from .. import vllm
from ..files import atomic
from ..interception.modules import is_gpt2_linear, model_type_of
from ..plan import Plan, Site
from ..runtime.applying import plan_of, sites_of
from . import schemes
from .packed import identity_of, stored_weight

_SHARD_BYTES = 1 << 28
_INDEX = "model.safetensors.index.json"
_MARK = "quantlib_recipe"  # in config.json
_TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.model", "chat_template.*")


def check_model(model: Any) -> None:
    """Whether the format can hold this architecture."""
    if not hasattr(getattr(model, "config", None), "to_json_file"):
        raise ValueError("A compressed-tensors checkpoint needs a transformers model. Use save_quantized.")
    if any(map(is_gpt2_linear, model.modules())):
        raise ValueError("compressed-tensors cannot hold GPT-2's Conv1D layers. Use save_quantized.")
    if any(parameter.ndim == 3 and "experts" in name for name, parameter in model.named_parameters()):
        raise ValueError("A mixture's stacked experts cannot be exported to compressed-tensors. Use save_quantized.")


def _check_folder(folder: Path) -> None:
    config = folder / "config.json"
    is_ours = config.exists() and _MARK in json.loads(config.read_text(encoding="utf-8"))
    if not is_ours and (config.exists() or any(folder.glob("*.safetensors"))):
        raise ValueError(f"{folder} holds another model. Export to a new folder.")


def _tensors(part: nn.Module, dtype: torch.dtype, done: set[str]) -> Iterator[tuple[str, Tensor]]:
    """Of a quantized model, or of one stage of it, but for the entries of its state dict that are `done`."""
    sites = [own.site for own in sites_of(part).values()]
    layers = {site.layer: site for site in sites if site.address.kind == "linear"}
    smoothed = (site for site in sites if site.smoothing is not None)
    divisors = {vllm.smoothing_source(site.layer, model_type_of(part)): site.smoothing for site in smoothed}
    seen = set()
    for name, tensor in part.state_dict().items():
        module, _, own = name.rpartition(".")
        divisor = divisors.get(module)
        is_tied = identity_of(tensor) in seen  # a head that is tied to the embedding has no entry
        seen.add(identity_of(tensor))
        if name in done or is_tied:
            continue
        done.add(name)
        if module in layers and own == "weight":
            encoded = _layer(part, layers[module], divisor, dtype)
            yield from ((f"{module}.{key}", value) for key, value in encoded.items())
        else:
            values = tensor.cpu() if divisor is None else (tensor.cpu().movedim(0, -1) / divisor.cpu()).movedim(-1, 0)
            yield name, values.to(dtype) if values.is_floating_point() else values
    for site in sites:
        if site.address.kind == "product" and site.weight:
            yield f"{site.callers[0]}.{'kv'[site.address.ordinal]}_scale", schemes.scales(site.weight, dtype)


def _layer(part: nn.Module, site: Site, divisor: Tensor | None, dtype: torch.dtype) -> dict[str, Tensor]:
    weight = stored_weight(part, site).to("cpu")
    if divisor is not None:
        scale = torch.as_tensor(weight.how.scale)
        by_row = divisor.cpu().view(1, -1, 1) if weight.how.group_size else divisor.cpu()
        weight = replace(weight, how=replace(weight.how, scale=scale / by_row))
    return schemes.tensors(site.input, weight, dtype)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        filename = f"model-{len({*files.values()}) + 1:05}.safetensors"
        with atomic(folder / filename) as draft:
            safetensors.torch.save_file(shard, draft, {"format": "pt"})
        files.update(dict.fromkeys(shard, filename))
        shard.clear()

    for name, tensor in tensors:
        shard[name], total = tensor.contiguous(), total + tensor.nbytes
        if sum(own.nbytes for own in shard.values()) > _SHARD_BYTES:
            flush()
    if shard:
        flush()
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=1))


def _write_config(model: Any, plan: Plan, dtype: torch.dtype, folder: Path) -> None:
    linear_layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(dtype).removeprefix("torch."), _MARK: plan.recipe}
    config["quantization_config"] = schemes.config(plan, linear_layers)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if (generation := getattr(model, "generation_config", None)) is not None:
        generation.to_json_file(folder / "generation_config.json")


def _copy_tokenizer(model: Any, folder: Path) -> None:
    """From where the model was loaded. One that was built from a configuration has none."""
    import huggingface_hub

    if not (source := model.name_or_path):
        return
    if not Path(source).is_dir():
        revision = getattr(model.config, "_commit_hash", None)
        source = huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=list(_TOKENIZER_FILES))
    for path in {path for pattern in _TOKENIZER_FILES for path in Path(source).glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)


def write_checkpoint(
    model: Any, plan: Plan, parts: Iterable[nn.Module], folder: Path, tokenizer: Any, dtype: torch.dtype | None
) -> None:
    """`parts` are the quantized model, whole or stage by stage. `model` gives only its architecture."""
    if find_spec("compressed_tensors") is None:
        raise ValueError("This export needs an extra: pip install 'quantlib-fp8[compressed-tensors]'")
    check_model(model)
    schemes.check(plan, model)
    _check_folder(folder)
    has_blocks = any(site.weight and site.weight.grid.block for site in plan.sites)
    dtype = torch.bfloat16 if has_blocks else dtype or model.dtype  # transformers unpacks them into nothing else
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft", dir=folder.parent) as name:
        draft = Path(name)
        tokenizer.save_pretrained(draft) if tokenizer is not None else _copy_tokenizer(model, draft)
        _write_config(model, plan, dtype, draft)
        _write_shards(chain.from_iterable(map(partial(_tensors, dtype=dtype, done=set()), parts)), draft)
        folder.mkdir(exist_ok=True)
        # Without its index, a folder that is half replaced cannot load.
        for earlier in (folder / _INDEX, *folder.glob("model-[0-9][0-9][0-9][0-9][0-9].safetensors")):
            earlier.unlink(missing_ok=True)
        for path in sorted(draft.iterdir(), key=lambda path: (path.name == _INDEX, path.name != "config.json")):
            shutil.move(path, folder / path.name)


def export_compressed_tensors(
    quantized: nn.Module, folder: str | Path, *, tokenizer: Any = None, dtype: torch.dtype | None = None
) -> None:
    """Write the weights, the configuration and the tokenizer, which by default is the one beside the float model.

    `dtype` is that of the scales and of the tensors that stay in float: by default the model's, and with a block
    format always bfloat16.
    """
    write_checkpoint(quantized, plan_of(quantized), [quantized], Path(folder), tokenizer, dtype)
