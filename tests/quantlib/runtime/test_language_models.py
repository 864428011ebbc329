import pytest
import torch

import quantlib as ql

from ..support import language_model, relative_error, run


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("recipe", ["fp8", "w8a8", "w4a16", "nvfp4", "mxfp4"])
def test_a_quantized_cache_is_causal_and_generates_what_a_full_pass_gives(recipe, attention):
    model, tokens = language_model()
    model.set_attn_implementation(attention)
    model = model.double()  # so that no rounding flips with the order of a sum
    quantized = ql.quantize(model, [tokens], recipe, scope="kv_cache")
    cached = [site for site in ql.plan_of(quantized).sites if site.address.kind == "product"]
    assert len(cached) == 4 and all(site.input is None and site.weight.scale for site in cached)
    whole = run(quantized, tokens)
    assert relative_error(whole, run(ql.quantize(model, [tokens], recipe), tokens)) > 1e-3
    assert run(quantized, torch.cat([tokens[:, :9], tokens.flip(1)[:, 9:]], 1))[:, :9].equal(whole[:, :9])
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    written = quantized.generate(tokens[:1, :5], max_new_tokens=12, **options)
    assert relative_error(torch.stack(written.logits, 1), run(quantized, written.sequences)[:, 4:-1]) < 1e-5


def test_the_cache_holds_the_rounded_keys_and_values():
    model, tokens = language_model(blocks=1)
    quantized = ql.quantize(model, [tokens], "fp8", scope="kv_cache", include="*.product*")
    cache = model(tokens, use_cache=True).past_key_values.layers[0]
    for site, states in zip(ql.plan_of(quantized).sites, (cache.keys, cache.values), strict=True):
        assert site.weight.scale == pytest.approx(float(states.abs().max()) / 448)


def test_save_pretrained_refuses_to_write_another_model(tmp_path):
    model, tokens = language_model()
    quantized = ql.quantize(model, [tokens], "fp8")
    for module in (quantized, quantized.model):
        with pytest.raises(ValueError, match="export_compressed_tensors"):
            module.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
