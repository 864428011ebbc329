"""Quantize a language model with us and with llm-compressor, each in a process of its own, on the same windows."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

MODEL, WINDOW, CALIBRATION_WINDOWS, SCORED_WINDOWS = "HuggingFaceTB/SmolLM2-135M", 512, 32, 8
# scheme: our recipe's options
_OURS: dict[str, dict[str, Any]] = {
    "W4A16": {"recipe": "w4a16", "group_size": 64},
    "FP8_DYNAMIC": {"recipe": "fp8"},
}


def windows(filename: str, count: int) -> Tensor:
    text = Path(os.environ["QUANTLIB_DATA"], "wikitext-2", filename).read_text(encoding="utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text[: 20 * count * WINDOW], verbose=False).input_ids
    return torch.tensor(tokens[: count * WINDOW]).view(count, 1, WINDOW)


def _load() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def _ours(scheme: str, batches: Tensor) -> Any:
    from quantlib import quantize

    has_data = scheme == "W4A16"
    inputs = [{"input_ids": batch, "use_cache": False} for batch in batches] if has_data else None
    return lambda model: quantize(model, inputs, **_OURS[scheme], target="vllm", inplace=True)


def with_llm_compressor(scheme: str, batches: Tensor) -> Any:
    import datasets
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    if scheme == "FP8_DYNAMIC":
        return lambda model: oneshot(model=model, recipe=QuantizationModifier(scheme=scheme, ignore=["lm_head"]))
    group = preset_name_to_scheme(scheme, ["Linear"])
    if scheme == "W4A16":
        group.weights.group_size = 64
    recipe = GPTQModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    rows = batches[:, 0]
    dataset = datasets.Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()})
    return lambda model: oneshot(model=model, dataset=dataset, recipe=recipe, num_calibration_samples=len(rows))


@torch.no_grad()
def kl_between(quantized: Any, exact: Any, batches: Tensor) -> float:
    total = 0.0
    for batch in batches:
        own, theirs = (model(batch).logits[0].log_softmax(1) for model in (quantized, exact))
        total += float(torch.nn.functional.kl_div(own, theirs, reduction="batchmean", log_target=True))
    return total / len(batches)


def _measure(tool: str, scheme: str) -> dict[str, float]:
    """The time leaves out imports and loading."""
    quantize = (_ours if tool == "ours" else with_llm_compressor)(
        scheme, windows("wiki.valid.raw", CALIBRATION_WINDOWS)
    )
    model, start = _load(), time.perf_counter()
    quantize(model)
    seconds, megabytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"s": seconds, "MB": megabytes, "KL": kl_between(model, _load(), windows("wiki.test.raw", SCORED_WINDOWS))}


def _in_a_process(tool: str, scheme: str) -> dict[str, float]:
    command = [sys.executable, "-m", __name__, tool, scheme]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.splitlines()[-1])


def run() -> Iterator[dict[str, Any]]:
    for scheme in _OURS:
        ours, theirs = (_in_a_process(tool, scheme) for tool in ("ours", "theirs"))
        sides = {"our": ours, "its": theirs}
        row = {
            f"{side} {key}": round(own[key], 4 if key == "KL" else None) for key in ours for side, own in sides.items()
        }
        is_met = 2 * ours["s"] <= theirs["s"] and ours["MB"] <= theirs["MB"] and ours["KL"] <= theirs["KL"]
        yield {"scheme": scheme, **row, "met": is_met}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
