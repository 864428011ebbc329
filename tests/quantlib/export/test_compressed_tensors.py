import json
import re

import pytest
import safetensors.torch
import torch
import transformers

import quantlib as ql

from ..support import cnn, language_model, relative_error, run

pytest.importorskip("compressed_tensors")

SCHEMES = {
    "fp8": ("fp8", {}),
    "w8a8": ("w8a8", {"smoothing": True}),
    "static int8": ("int8", {}),
    "auto": ("auto", {}),
    "w4a16": ("w4a16", {}),
    "zero points": ("w4a16", {"group_size": 32, "weight_zero_point": True}),
    "int3": ("w4a16", {"weight_candidates": "int3", "group_size": 64}),
    "w8a16": ("int8", {"candidates": [], "weight_candidates": "int8"}),
    "nvfp4": ("nvfp4", {"compensation": True, "weight_scale": "clip", "smoothing": True}),
    "mxfp4": ("mxfp4", {"smoothing": True}),
    "mxfp8": ("mxfp8", {}),
    "kv cache": ("fp8", {"scope": "kv_cache"}),
    "mixed": ("fp8", {"overrides": {"*.0.mlp": "w4a16", "*.1.self_attn": "w8a8"}, "exclude": "*.1.mlp.down_proj"}),
}
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def kl(logits, reference):
    own, theirs = (x.float().log_softmax(-1).flatten(0, 1) for x in (logits, reference))
    return float(torch.nn.functional.kl_div(own, theirs, reduction="batchmean", log_target=True))


def check_the_rules_of_vllm(folder, float_model):
    """From the files alone."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors = {
        name: x for path in folder.glob("*.safetensors") for name, x in safetensors.torch.load_file(path).items()
    }

    def scheme_of(layer):
        groups = [own for own in config["config_groups"].values() if {layer, "Linear"} & {*own["targets"]}]
        return None if layer in config["ignore"] else groups[0] | {"targets": None}

    def single_scales(layer):
        names = ("input_scale", "weight_scale", "weight_global_scale", "input_global_scale")
        return [x.item() for name in names if (x := tensors.get(f"{layer}.{name}")) is not None and x.numel() == 1]

    for layer in (name for name, module in float_model.named_modules() if isinstance(module, torch.nn.Linear)):
        parent, _, name = layer.rpartition(".")
        for sibling in (f"{parent}.{other}" for names in FUSED if name in names for other in names):
            assert scheme_of(sibling) == scheme_of(layer) and single_scales(sibling) == single_scales(layer)
        assert (f"{layer}.bias" in tensors) == (float_model.get_submodule(layer).bias is not None)
        if (scheme := scheme_of(layer)) is None:
            continue
        weights, inputs = scheme["weights"], scheme.get("input_activations")
        if inputs:
            assert all(inputs.get(key) == weights.get(key) for key in ("type", "num_bits", "group_size"))
            assert weights["symmetric"]
        assert weights.get("group_size") in ((16,) if weights["strategy"] == "tensor_group" else (None, 32, 64, 128))
        assert not weights.get("actorder")
    known = r"(weight(_packed|_scale|_shape|_zero_point|_global_scale)?|input(_global)?_scale|[kv]_scale|bias)"
    assert all(re.fullmatch(known, name.rpartition(".")[2]) for name in tensors)
    assert "lm_head" in config["ignore"]
    if cache := config.get("kv_cache_scheme"):
        assert (cache["type"], cache["num_bits"], cache["symmetric"], cache["strategy"]) == ("float", 8, True, "tensor")


@pytest.mark.parametrize(
    ("layout", "scheme"), [*(("llama", scheme) for scheme in SCHEMES), *((own, "auto") for own in ("qwen2", "gemma2"))]
)
def test_from_pretrained_loads_the_simulated_model(layout, scheme, tmp_path):
    (model, tokens), (recipe, options) = language_model(layout), SCHEMES[scheme]
    quantized = ql.quantize(model, [tokens], recipe, target="vllm", **options)
    ql.export_compressed_tensors(quantized, tmp_path, dtype=torch.bfloat16)
    check_the_rules_of_vllm(tmp_path, model)
    dtype = "auto" if ql.plan_of(quantized).sites[0].weight.grid.block else torch.float32
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    others = torch.randint(1, 99, (64, 24))
    exact, simulated, reloaded = (run(own, others) for own in (model, quantized, loaded))
    assert kl(reloaded, exact) == pytest.approx(kl(simulated, exact), rel=0.1)
    if not ql.plan_of(quantized).sites[0].input:
        assert relative_error(reloaded, simulated) < 1e-5
    if options.get("smoothing"):
        assert any(site.smoothing is not None for site in ql.plan_of(quantized).sites)


def test_mx_inputs_round_as_compressed_tensors_rounds_them():
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    model, tokens = language_model()
    site = ql.plan_of(ql.quantize(model, [tokens], "mxfp8", target="vllm")).sites[0]
    x, arguments = (torch.randn(500, 64) ** 3).bfloat16().float(), preset_name_to_scheme("MXFP8", []).input_activations
    assert site.round_input(x).equal(fake_quantize(x, *compute_dynamic_scales_and_zp(x, arguments, None), arguments))
    assert not site.round_input(x).equal(ql.fake_quantize(x, "mxfp8"))


@pytest.mark.parametrize("recipe", ["fp8", "w8a8"])
def test_the_servers_recipes_need_no_target(recipe, tmp_path):
    model, tokens = language_model()
    ql.export_compressed_tensors(ql.quantize(model, [tokens], recipe), tmp_path)
    check_the_rules_of_vllm(tmp_path, model)


@pytest.mark.parametrize(
    ("recipe", "options", "cause"),
    [
        ("hif8_cast", {}, "hif8 weights"),
        ("nvfp4", {}, "one matrix with"),
        ("mxfp4", {}, "another rule"),
        ("w4a16", {}, "do not divide"),
        ("w8a8", {"smoothing": True}, "smoothing"),
        ("w8a8", {"candidates": "e4m3fn", "weight_candidates": "int8"}, "e4m3fn inputs with int8"),
        ("fp8", {"exclude": "*.k_proj"}, "one matrix with"),
        ("fp8", {"quantize_head": True}, "the head"),
        ("fp8", {"scope": "attention"}, "only the KV cache"),
    ],
)
def test_a_plan_that_vllm_would_misread_is_refused(recipe, options, cause, tmp_path):
    model, tokens = language_model()
    with pytest.raises(ValueError, match=cause):
        ql.export_compressed_tensors(ql.quantize(model, [tokens], recipe, **options), tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("layout", "recipe", "options", "cause"),
    [
        ("gpt2", "fp8", {}, "Conv1D"),
        ("llama", "hif8", {}, "none of the formats"),
        ("llama", "w4a8", {}, "none of the formats"),
        ("llama", "w4a16", {"group_size": 16}, "32, 64 or 128"),
        ("llama", "fp8", {"quantize_head": True}, "head in float"),
    ],
)
def test_the_target_refuses_before_any_batch_is_read(layout, recipe, options, cause):
    with pytest.raises(ValueError, match=cause):
        ql.quantize(language_model(layout)[0], map(pytest.fail, ["it read"]), recipe, target="vllm", **options)


def test_it_replaces_its_own_checkpoint_and_no_other(tmp_path):
    model, tokens = language_model()
    model.save_pretrained(tmp_path / "float")
    (tmp_path / "float/tokenizer.json").write_text("{}")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    with pytest.raises(ValueError, match="holds another model"):
        ql.export_compressed_tensors(ql.quantize(model, [tokens], "fp8"), tmp_path / "float")
    for recipe in ("fp8", "w8a8"):
        ql.export_compressed_tensors(ql.quantize(model, [tokens], recipe), tmp_path / "ours")
    assert (
        "int-quantized" in (tmp_path / "ours/config.json").read_text() and (tmp_path / "ours/tokenizer.json").exists()
    )
    with pytest.raises(ValueError, match="needs a transformers model"):
        ql.export_compressed_tensors(ql.quantize(cnn()[0], [cnn()[1]], "int8"), tmp_path / "cnn")
