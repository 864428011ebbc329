"""The runner's peak memory while it quantizes, scores and exports a large language model."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import safetensors.torch
import torch
import transformers


def save_like_llama_7b(folder: Path) -> None:
    """Random weights, a block to a shard. Its tokenizer is only there to turn the text into some tokens."""
    config = transformers.LlamaConfig(vocab_size=32000, max_position_embeddings=4096, dtype=torch.bfloat16)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    with accelerate.init_empty_weights():
        shapes = {name: x.shape for name, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    files = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors" for name in shapes}
    noise = torch.randn(max(shape.numel() for shape in shapes.values())).mul_(0.02).bfloat16()
    for filename in set(files.values()):
        own = {name: shape for name, shape in shapes.items() if files[name] == filename}
        tensors = {name: noise[: shape.numel()].view(shape) + (len(shape) == 1) for name, shape in own.items()}
        safetensors.torch.save_file(tensors, folder / filename, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _peak(words: list[str]) -> float:
    """Resident, in gigabytes."""
    with tempfile.TemporaryDirectory() as output:
        command = [
            sys.executable,
            "tasks/run.py",
            *words,
            "export=compressed_tensors",
            "device=cpu",
            f"output={output}",
        ]
        process = subprocess.Popen(command, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise ValueError(f"{' '.join(words)} failed.")
    return usage.ru_maxrss * 1024 / 1e9


def run() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        save_like_llama_7b(Path(folder))
        jobs = [
            ("SmolLM2-1.7B", 3.4, ["model=smollm2_1.7b"], "fp8", 1024, 3.4),
            ("SmolLM2-1.7B", 3.4, ["model=smollm2_1.7b"], "w4a16", 1024, 3.4),
            ("Like Llama-2-7B, random", 13.5, ["model=hf", f"model.name={folder}"], "fp8", 64, 6),
        ]
        for name, size, model, recipe, window, limit in jobs:
            peak = _peak([*model, f"format={recipe}", f"lm.window={window}", "lm.samples=1", "lm.limit=1"])
            row = {"model": name, "weights, GB": size, "format": recipe, "window": window}
            yield row | {"peak, GB": peak, "target": limit, "met": peak < limit}
