"""Whole architectures that the library was not built around, with random weights, against torch's own MAC counter."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import quantlib as ql
from quantlib.calibration.batches import call_model

from ..support import relative_error

TOKENS = torch.arange(3, 27).view(2, 12)
TEXT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
SEQUENCES = {
    "encoder_layers": 1,
    "decoder_layers": 1,
    "d_model": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}


def from_timm(name, size=64, **options):
    return timm.create_model(name, num_classes=10, **options), torch.randn(2, 3, size, size)


def from_transformers(name, batch=TOKENS, **options):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **options)), batch


ARCHITECTURES = {
    "convnext": lambda: from_timm("test_convnext"),
    "nfnet": lambda: from_timm("test_nfnet"),
    "mambaout": lambda: from_timm("test_mambaout"),
    "same padding": lambda: from_timm("tf_mobilenetv3_small_075", 65),
    "swin": lambda: from_timm("swinv2_tiny_window8_256", img_size=64, embed_dim=24, depths=(2, 2), num_heads=(2, 2)),
    "shufflenet": lambda: (torchvision.models.shufflenet_v2_x0_5(), torch.randn(2, 3, 64, 64)),
    "seq2seq": lambda: (
        torch.nn.Transformer(16, 2, 1, 1, 16, batch_first=True),
        (torch.randn(2, 5, 16), torch.randn(2, 4, 16)),
    ),
    "t5": lambda: from_transformers(
        "t5", {"input_ids": TOKENS, "decoder_input_ids": TOKENS[:, :5]}, **TEXT, d_ff=32, d_kv=8
    ),
    "whisper": lambda: from_transformers(
        "whisper",
        {"input_features": torch.randn(2, 80, 40), "decoder_input_ids": TOKENS},
        **SEQUENCES,
        max_source_positions=20,
    ),
    "wav2vec2": lambda: from_transformers("wav2vec2", torch.randn(2, 2000), **TEXT, conv_dim=[16] * 7),
    "albert": lambda: from_transformers("albert", **TEXT | {"num_hidden_layers": 3}),
    "deberta": lambda: from_transformers("deberta-v2", **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "bloom": lambda: from_transformers("bloom", **TEXT),
    "falcon": lambda: from_transformers("falcon", **TEXT),
    "mixtral": lambda: from_transformers("mixtral", **TEXT, num_key_value_heads=1, num_local_experts=2),
    "mamba": lambda: from_transformers("mamba", **TEXT),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_every_multiplication_is_quantized_or_accounted_for(name):
    model, batch = ARCHITECTURES[name]()
    exact = tree_leaves(call_model(model.eval().requires_grad_(False), batch))[0]
    calibration = ql.calibrate(model, [batch], scope="attention", rows=64)
    plan = ql.select(calibration, "int8", scope="attention")
    quantized = ql.apply(model, plan)
    assert 0 < relative_error(tree_leaves(call_model(quantized, batch))[0], exact) < 0.3
    with FlopCounterMode(display=False) as counter:
        call_model(quantized, batch)
    assert plan.total_macs * 2 == pytest.approx(counter.get_total_flops() / 2, rel=0.01)
    assert not plan.skipped
    assert plan.mac_share == pytest.approx(1), plan.skipped
