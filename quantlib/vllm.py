"""What vLLM's loader assumes of a language model's layers. Most breaches of it are silent."""

from collections import defaultdict
from collections.abc import Iterable

GROUP_SIZES = (128, 64, 32)
# It makes one matrix of each of these sets.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# In these, each of the two norms ends by multiplying with its weight, and feeds nothing but the layers below.
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_NORMS = dict.fromkeys(_FUSED[0], "input_layernorm") | dict.fromkeys(_FUSED[1], "post_attention_layernorm")
_WITH_GATED_MLP = (*_LIKE_LLAMA, "gemma", "gemma2", "gemma3_text")


def fused_sets(layers: Iterable[str]) -> list[list[str]]:
    """The layers, with those that become one matrix together."""
    sets = defaultdict(list)
    for layer in layers:
        parent, _, name = layer.rpartition(".")
        sets[parent, next((names for names in _FUSED if name in names), name)].append(layer)
    return list(sets.values())


def smoothing_source(layer: str, model_type: str) -> str | None:
    """The module before a layer, whose output channels can take over that layer's smoothing."""
    parent, _, name = layer.rpartition(".")
    if name == "down_proj" and model_type in _WITH_GATED_MLP:
        return f"{parent}.up_proj"
    if name in _NORMS and model_type in _LIKE_LLAMA:
        return f"{parent.rpartition('.')[0]}.{_NORMS[name]}"
    return None
