"""Small models, and plain references that share no code with the library's flow."""

import itertools

import pytest
import torch
import transformers
from torch import nn

import quantlib as ql

# One format for each branch of the rule.
KINDS = ["e4m3fn", "int8", "hif8", "e3m0fn", "e3m4_nosub"]
needs_compile = pytest.mark.skipif(
    not torch._dynamo.is_dynamo_supported(), reason="this torch has no torch.compile for this Python"
)
FP8 = ("e5m2", "e4m3", "e3m4", "e2m5")


class Wrap(nn.Module):
    """A model made of a function and the parts that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def trained(norm):
    """Give a norm statistics that are far from the identity."""
    with torch.no_grad():
        for name in ("weight", "running_var"):
            if getattr(norm, name) is not None:
                getattr(norm, name).uniform_(0.5, 2)
        for name in ("bias", "running_mean"):
            if getattr(norm, name) is not None:
                getattr(norm, name).normal_()
    return norm


def cnn():
    layers = [nn.Conv2d(3, 40, 3, padding=1, bias=False), trained(nn.BatchNorm2d(40)), nn.ReLU()]
    layers += [nn.Conv2d(40, 40, 3, groups=40), nn.ConvTranspose2d(40, 8, 2, 2), nn.AdaptiveAvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10)).eval(), (
        torch.arange(6 * 3 * 64) * 37 % 256 / 64 - 2
    ).view(3, 6, 8, 8).transpose(0, 1).contiguous()


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 1).eval(), torch.randn(6, 5, 16)


def gpt():
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 99, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval(), torch.randint(99, (6, 7))


LAYOUTS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "gemma2": {"head_dim": 32, "sliding_window": 4},
    "gemma3_text": {"head_dim": 32, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def language_model(layout="llama", blocks=2):
    """With a few loud channels, as trained ones have."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    options = sizes | LAYOUTS[layout] | {"num_hidden_layers": blocks, "vocab_size": 99, "max_position_embeddings": 64}
    if "layer_types" in options:
        options["layer_types"] = options["layer_types"][:blocks]
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(layout, initializer_range=0.1, **options, **tokens)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("layernorm.weight"):
            parameter.data[:3] += 8
        parameter.data = parameter.data.bfloat16().float()
    return model, torch.randint(1, 99, (8, 24))


MODELS = [cnn, encoder, gpt]


@torch.no_grad()
def run(model, *args, **kwargs):
    output = model(*args, **kwargs)
    return getattr(output, "logits", output)


def minmax(x, name):
    return ql.fake_quantize(x, name, x.abs().max() / ql.get_format(name).target)


def with_weight(layer, x, weight):
    return torch.func.functional_call(layer, {"weight": weight}, (x,)).detach()


def pair_errors(layer, x, names):
    """Each pair's output MSE, by running the layer itself."""
    weight, exact = layer.weight.detach(), run(layer, x)
    return {
        (a, b): float((with_weight(layer, minmax(x, a), minmax(weight, b)) - exact).double().square().mean())
        for a, b in itertools.product(names, names)
    }


def relative_error(output, reference):
    return float((output - reference).norm() / reference.norm())


def formats_of(plan, index=0):
    return plan.sites[index].input.name, plan.sites[index].weight.name


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) ** 3


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = (x.cpu().double().numpy() for x in (actual, expected))
    is_nan = expected != expected
    assert (actual != actual).tobytes() == is_nan.tobytes()
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()
