import copy
import pickle
import threading
import types

import pytest
import timm
import torch
import torch.utils.flop_counter
import transformers
from torch import nn
from torch.nn import functional

import quantlib as ql

from ..support import MODELS, Wrap, cnn, encoder, gpt, minmax, relative_error, run, with_weight

LAYERS = {
    "linear": (lambda: nn.Linear(6, 4), (3, 5, 6)),
    "vector": (lambda: nn.Linear(6, 4), (6,)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 7, 7)),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, 2, 1, groups=4), (2, 4, 7, 6)),
    "dilated": (lambda: nn.Conv2d(4, 4, (3, 2), dilation=(2, 3), padding=(2, 1)), (2, 4, 7, 7)),
    "same": (lambda: nn.Conv2d(4, 4, (2, 3), padding="same"), (2, 4, 7, 7)),
    "reflect": (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), (2, 4, 7, 7)),
    "circular": (lambda: nn.Conv1d(4, 4, 3, padding=2, padding_mode="circular"), (2, 4, 7)),
    "unbatched": (lambda: nn.Conv2d(4, 4, 3), (4, 7, 7)),
    "3-d": (lambda: nn.Conv3d(2, 4, (2, 3, 1), (1, 2, 1), 1), (2, 2, 4, 5, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), (2, 4, 5, 4)),
    "transposed groups": (lambda: nn.ConvTranspose1d(4, 6, 3, 3, groups=2, dilation=2), (2, 4, 5)),
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_computes_on_its_rounded_input_and_weight(kind):
    make, shape = LAYERS[kind]
    layer, x = make(), torch.randn(shape)
    quantized = ql.quantize(layer, [x], "e4m3")
    assert quantized.weight.equal(minmax(layer.weight.detach(), "e4m3"))
    torch.testing.assert_close(run(quantized, x), with_weight(layer, minmax(x, "e4m3"), quantized.weight.detach()))


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("recipe", ["e4m3", "auto", "mxfp6"])
def test_the_sampled_rows_give_the_layers_true_error_and_macs(kind, recipe):
    make, shape = LAYERS[kind]
    layer, x = make(), torch.randn(shape)
    nn.init.zeros_(layer.bias)
    calibration = ql.calibrate(layer, [x])
    plan = ql.select(calibration, recipe)
    expected = relative_error(run(ql.apply(layer, plan), x), run(layer, x)) ** 2
    assert ql.layer_errors(calibration, plan).error.item() == pytest.approx(expected, rel=2e-3)
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        layer(x)
    assert plan.total_macs * len(x) == pytest.approx(counter.get_total_flops() / 2)


def test_a_transposed_convolution_has_its_scales_on_axis_1():
    layer = nn.ConvTranspose2d(4, 6, 3)
    plan = ql.select(ql.calibrate(layer, [torch.randn(2, 4, 5, 5)]), "int8", per_channel=True)
    torch.testing.assert_close(plan.sites[0].weight.scale, layer.weight.detach().abs().amax((0, 2, 3)) / 127)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: functional.linear(x, self.w),
        lambda self, x: functional.linear(input=x, weight=self.w),
        lambda self, x: x @ self.w.T,
        lambda self, x: torch.addmm(torch.zeros(4), x, self.w.t()),
        lambda self, x: x.mm(self.w.t()),
        lambda self, x: (self.w @ x.T).T,
        lambda self, x: functional.linear(x, self.w * 1),
        lambda self, x: functional.conv1d(x[:, :, None], self.w[:, :, None])[:, :, 0],
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_functional_calls_are_quantized(function, mode):
    model, x = Wrap(function, w=nn.Parameter(torch.randn(4, 6))), torch.randn(5, 6)
    expected = minmax(x, "e5m2") @ minmax(model.w.detach(), "e5m2").T
    with mode():
        quantized = ql.quantize(model, [x], "e5m2")
        torch.testing.assert_close(quantized(x), expected)
        torch.testing.assert_close(quantized.forward(x), expected)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention_equals_its_parts_quantized_by_hand(need_weights):
    attention, x = nn.MultiheadAttention(8, 2, bias=False, batch_first=True).eval(), torch.randn(3, 5, 8)
    model = Wrap(lambda self, x: self.attention(x, x, x, need_weights=need_weights)[0], attention=attention)

    def mix(x, weights):
        heads = [(x @ weight.T).unflatten(2, (2, 4)).transpose(1, 2) for weight in weights]
        return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

    weights = attention.in_proj_weight.detach().chunk(3)
    mixed = mix(minmax(x, "e4m3"), [minmax(weight, "e4m3") for weight in weights])
    mixed = ql.fake_quantize(mixed, "e4m3", mix(x, weights).abs().max() / 240)
    expected = mixed @ minmax(attention.out_proj.weight.detach(), "e4m3").T
    torch.testing.assert_close(run(ql.quantize(model, [x], "e4m3"), x), expected)


@pytest.mark.parametrize("include", ["*", "*.self_attn", "*.linear1"])
def test_the_fused_encoder_path_does_not_bypass_the_inputs_quantizers(include):
    model, x = encoder()
    quantized = ql.quantize(model, [x], "e5m2", include=include)
    padding = torch.arange(5) >= torch.tensor([5, 4, 3, 5, 2, 5])[:, None]
    for options in ({}, {"src_key_padding_mask": padding}):
        # With gradients on, torch never takes the fused path.
        torch.testing.assert_close(run(quantized, x, **options), quantized(x, **options).detach())
    assert relative_error(run(quantized, x), run(model, x)) > 1e-3


@pytest.mark.parametrize("recipe", ["e4m3", "mxfp4", "auto"])
def test_gpt2s_layer_gives_what_a_linear_layer_does(recipe):
    layer, linear, x = transformers.Conv1D(8, 64), nn.Linear(64, 8), torch.randn(5, 40, 64)
    linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    ours, expected = (ql.quantize(own, [x], recipe) for own in (layer, linear))
    torch.testing.assert_close(run(ours, x=x), run(expected, x))


def test_gpt2s_layers_are_quantized_and_its_tied_embedding_is_not():
    model, tokens = gpt()
    quantized = ql.quantize(model, [tokens], "e4m3")
    assert len(ql.plan_of(quantized).sites) == 5
    assert quantized.transformer.wte.weight.equal(model.transformer.wte.weight)
    for name in ("lm_head.weight", "transformer.h.0.mlp.c_fc.weight"):
        assert quantized.get_parameter(name).equal(minmax(model.get_parameter(name).detach(), "e4m3"))
    assert quantized.generate(tokens[:1], max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (1, 9)


def test_an_embedding_used_as_a_function_keeps_its_values():
    model = Wrap(lambda self, ids: functional.linear(self.table(ids), self.table.weight), table=nn.Embedding(9, 4))
    ids, table = torch.arange(9), model.table.weight.detach()
    quantized = ql.quantize(model, [ids], "int4")
    assert quantized.table.weight.equal(table)
    torch.testing.assert_close(run(quantized, ids), minmax(table, "int4") @ minmax(table, "int4").T)


def test_every_call_of_a_shared_module_is_seen_and_quantized():
    model = Wrap(lambda self, x: torch.stack([self.head(x), self.head.forward(3 * x)]), head=nn.Linear(4, 4))
    x = torch.randn(5, 4)
    quantized = ql.quantize(model, [x], "int4")
    expected = with_weight(model.head, minmax(torch.stack([x, 3 * x]), "int4"), quantized.head.weight.detach())
    torch.testing.assert_close(run(quantized, x), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3)),
        lambda: timm.layers.StdConv2d(3, 4, 3, padding=0),
    ],
)
@pytest.mark.parametrize("has_data", [True, False])
def test_a_computed_weight_is_quantized_as_computed(make, has_data):
    layer, x = make(), torch.randn(2, 3, 5, 5)
    weight = layer.weight.detach()
    if isinstance(layer, timm.layers.StdConv2d):
        weight = functional.batch_norm(weight.reshape(1, 4, -1), None, None, training=True, eps=layer.eps).view_as(
            weight
        )
    expected = functional.conv2d(ql.fake_quantize(x, "hif8"), minmax(weight, "hif8"), layer.bias)
    quantized = ql.quantize(nn.Sequential(layer), [x] if has_data else None, "hif8_cast")
    torch.testing.assert_close(run(quantized, x), expected.detach())


@pytest.mark.parametrize(
    "make",
    [encoder, gpt, lambda: (Wrap(lambda self, x: x @ self.w, w=nn.Parameter(torch.randn(4, 3))), torch.randn(2, 4))],
)
def test_cast_needs_no_data(make):
    model, x = make()
    blind, seeing = (run(ql.quantize(model, batches, "hif8_cast"), x) for batches in (None, [x]))
    assert blind.equal(seeing)
    assert relative_error(blind, run(model, x)) > 1e-3


def test_other_recipes_say_that_they_need_data():
    with pytest.raises(ValueError, match="needs calibration batches"):
        ql.quantize(nn.Linear(2, 2), None, "int8")


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("recipe", ["all_mixed", "auto"])
def test_copies_pickles_and_casts_stay_quantized(make, recipe):
    model, x = make()
    quantized = ql.quantize(model, [x], recipe)
    expected = run(quantized, x)
    twins = [copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized)), copy.deepcopy(quantized).to("cpu")]
    for parameter in quantized.parameters():
        parameter.data = torch.zeros_like(parameter)  # a twin that still called the original would show
    for twin in twins:
        assert run(twin, x).equal(expected)
    assert run(twins[0].bfloat16(), x.bfloat16() if x.is_floating_point() else x).dtype == torch.bfloat16


@pytest.mark.parametrize("make", MODELS)
def test_the_float_model_is_left_alone(make):
    model, x = make()
    expected, state = run(model, x), copy.deepcopy(model.state_dict())
    quantized = ql.quantize(model.train(), [x], "auto")
    assert model.training and not quantized.training
    run(quantized.train(), x)
    assert all(tensor.equal(state[name]) for name, tensor in model.state_dict().items())
    assert run(model.eval(), x).equal(expected)


@pytest.mark.parametrize("make", MODELS)
def test_in_place_gives_the_same_model(make):
    model, x = make()
    expected = run(ql.quantize(model, [x], "auto"), x)
    assert ql.quantize(model, [x], "auto", inplace=True) is model
    assert run(model, x).equal(expected)
    with pytest.raises(ValueError, match="already quantized"):
        ql.quantize(model, [x], "int8")


def test_fp32_changes_nothing():
    model, x = cnn()
    assert run(ql.quantize(model, [x], "fp32"), x).equal(run(model, x))


def test_a_plan_refuses_other_weights():
    model, x = cnn()
    with pytest.raises(ValueError, match="another model"):
        ql.apply(cnn()[0], ql.select(ql.calibrate(model, [x]), "int8"))


def test_an_error_in_the_forward_pass_leaves_no_interception_behind():
    model, x = encoder()
    quantized, expected = ql.quantize(model, [x], "int4"), run(model, x)
    with pytest.raises((AssertionError, RuntimeError)):
        quantized(x[..., :3])
    assert not torch.overrides.has_torch_function([x])
    assert run(model, x).equal(expected)


def test_threads_share_a_quantized_model():
    model, x = encoder()
    quantized, outputs = ql.quantize(model, [x], "int4"), []
    threads = [threading.Thread(target=lambda: outputs.extend(run(quantized, x) for _ in range(20))) for _ in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert len(outputs) == 60 and all(output.equal(run(quantized, x)) for output in outputs)


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"attn_mask": torch.eye(5)[[0, 1, 2, 3, 3]].T > 0}, {"scale": 0.3}]
)
def test_attention_scope_rounds_both_products(options):
    def attend(self, x):
        x = x + 0 * self.layer(x)
        return functional.scaled_dot_product_attention(x, x[:, :1].flip(2), x[:, 1:], enable_gqa=True, **options)

    model, x = Wrap(attend, layer=nn.Linear(8, 8)), torch.randn(3, 2, 5, 8)
    plain, scoped = (ql.quantize(model, [x], "int8", scope=scope) for scope in ((), "attention"))
    assert ql.plan_of(plain).mac_share == pytest.approx(64 / (64 + 2 * 40))
    assert list(ql.plan_of(plain).skipped) == ["product0", "product1"]
    assert ql.plan_of(scoped).mac_share == 1
    assert run(plain, x).equal(run(model, x))
    assert 1e-3 < relative_error(run(scoped, x), run(model, x)) < 0.03


def test_attention_scope_equals_a_product_rounded_by_hand():
    model = Wrap(lambda self, a, b: (self.layer(a), a @ b)[1], layer=nn.Linear(8, 8))
    a, b = torch.randn(3, 5, 8), torch.randn(3, 8, 4)
    quantized = ql.quantize(model, [(a, b)], "e4m3", scope="attention")
    torch.testing.assert_close(run(quantized, a, b), minmax(a, "e4m3") @ minmax(b, "e4m3"))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_attention_scope_leaves_rotary_positions_in_float(implementation):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=20, num_key_value_heads=1, attn_implementation=implementation)
    quantized = ql.quantize(transformers.LlamaForCausalLM(config), [torch.randint(20, (2, 6))], scope="attention")
    frame = ql.plan_of(quantized).to_frame()
    assert list(frame[frame.kind == "product"].layer) == [f"model.layers.0.self_attn.product{n}" for n in (0, 1)]


def test_extra_scope_rounds_the_inputs_of_activations_and_pools():
    model, x = (
        nn.Sequential(nn.ReLU(), nn.MaxPool1d(2), nn.Sigmoid(), nn.Linear(3, 3), nn.Softmax(-1)),
        torch.randn(4, 6),
    )
    assert len(ql.plan_of(ql.quantize(model, [x], "int4", scope="extra")).sites) == 5
    quantized = ql.quantize(model, [x], "int4", scope="extra", include="0")
    assert run(quantized, x).equal(run(model, minmax(x, "int4")))


def test_per_token_scales_follow_each_row():
    layer, x = nn.Linear(8, 4), torch.randn(5, 8) * torch.logspace(-3, 3, 5)[:, None]
    quantized = ql.quantize(layer, [torch.randn(3, 8)], "int8", per_token=True)
    rounded = torch.stack([minmax(row, "int8") for row in x])
    torch.testing.assert_close(run(quantized, x), with_weight(layer, rounded, quantized.weight.detach()))


def test_blocks_run_along_the_reduction_axis():
    layer, x = nn.Conv2d(64, 4, 3), torch.randn(2, 64, 5, 5)
    weight = ql.fake_quantize(layer.weight.detach(), "mxfp4", axis=1)
    expected = with_weight(layer, ql.fake_quantize(x, "mxfp4", axis=1), weight)
    torch.testing.assert_close(run(ql.quantize(layer, [x], "mxfp4"), x), expected, atol=1e-5, rtol=1e-5)


def test_stochastic_rounding_is_seeded_and_fresh_for_each_call():
    model, x = cnn()
    first, again, other = (ql.quantize(model, [x], "int6", rounding="stochastic", seed=seed) for seed in (1, 1, 2))
    output = run(first, x)
    assert output.equal(run(again, x))
    assert not output.equal(run(other, x)) and not output.equal(run(first, x))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("recipe", ["all_mixed", "auto", "mxfp8"])
def test_on_cuda_the_forward_pass_never_waits_for_the_host(make, recipe):
    model, x = (part.cuda() for part in make())
    quantized = ql.quantize(model, [x], recipe)
    assert relative_error(run(quantized, x), run(model, x)) < 0.2
    torch.cuda.set_sync_debug_mode("default" if make is gpt else "error")  # transformers waits by itself
    try:
        run(quantized, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_forward_set_on_the_instance_is_followed():
    layer, x = nn.Linear(4, 4, bias=False), torch.randn(5, 4)
    layer.forward = types.MethodType(lambda self, x: x + functional.linear(x.tanh(), self.weight), layer)
    expected = x + minmax(x.tanh(), "int4") @ minmax(layer.weight.detach(), "int4").T
    torch.testing.assert_close(run(ql.quantize(layer, [x], "int4"), x), expected)


@pytest.mark.parametrize("recipe", ["int8", "auto"])
def test_each_expert_is_its_own_site_in_whatever_order_they_run(recipe):
    def mix(self, x, chosen):
        return torch.stack([functional.linear(x, self.experts[index]) for index in chosen])

    experts = nn.Parameter(torch.randn(3, 4, 8) * torch.tensor([1, 100, 1])[:, None, None])
    model, x = Wrap(mix, experts=experts), torch.randn(50, 8)
    quantized = ql.quantize(model, [(x, torch.tensor([0, 1]))], recipe)
    assert ql.plan_of(quantized).skipped == {"experts[2]": "calibration never reached it"}
    errors = [*map(relative_error, *(run(own, x, torch.tensor([2, 1, 0])) for own in (quantized, model)))]
    assert errors[0] == 0 and 0 < min(errors[1:]) <= max(errors) < 0.02


def test_a_weight_that_comes_from_the_input_is_never_replaced_by_the_calibrated_one():
    model, x = (
        Wrap(lambda self, x: functional.linear(x, x.tanh()), w=nn.Parameter(torch.ones(1))),
        torch.randn(2, 30, 8),
    )
    assert relative_error(run(ql.quantize(model, [x[0]], "auto"), x[1]), run(model, x[1])) < 0.2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("make", [lambda: nn.Conv2d(256, 64, 3), lambda: nn.Linear(16, 256)])
def test_on_cuda_tf32_never_rounds_the_products_and_the_users_setting_stays(make, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    layer, x = make(), torch.randn(8, 256, 16, 16)
    quantized = ql.quantize(layer, [x], "int8")
    expected = run(quantized, x)
    assert relative_error(run(quantized.cuda(), x.cuda()).cpu(), expected) < 1e-5
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
