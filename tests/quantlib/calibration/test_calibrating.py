import copy

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import quantlib as ql
from quantlib.calibration.histogram import Histogram
from quantlib.calibration.sampling import Patches, RowSampler
from quantlib.plan.matrices import multiply_rows

from ..support import Wrap, cnn, gpt, run


def scales(calibration):
    return list(ql.select(calibration, "int8").to_frame().input_scale)


@pytest.mark.parametrize("batch_size", [1, 4, 7])
def test_exactly_the_samples_asked_for(batch_size):
    x = torch.randn(20, 4) * torch.arange(1, 21)[:, None] ** 2
    calibration = ql.calibrate(nn.Linear(4, 4), DataLoader(x, batch_size), samples=10)
    assert calibration.samples == 10
    assert scales(calibration) == [float(x[:10].abs().max() / 127)]


def test_each_kind_of_batch():
    model, x = Wrap(lambda self, x, gain=1: self.layer(x * gain), layer=nn.Linear(4, 4)), torch.randn(6, 4)
    pairs = DataLoader(TensorDataset(x, torch.zeros(6)), 4)
    expected = scales(ql.calibrate(model, [x]))
    for batches in (x, [(x, 1)], [{"x": x}], iter([x[:2], x[:0], x[2:]])):
        assert scales(ql.calibrate(model, batches)) == expected
    assert scales(ql.calibrate(model, pairs, forward=lambda model, batch: model(batch[0]))) == expected
    with pytest.raises(ValueError, match="forward=lambda"):
        ql.calibrate(model.layer, pairs)


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(**sizes, vocab_size=99))


@pytest.mark.parametrize("make", [bert, lambda: gpt()[0]])
@pytest.mark.parametrize("scope", [(), "attention"])
def test_padding_does_not_change_the_scales(make, scope):
    model, tokens = make(), torch.randint(1, 99, (3, 32))

    def padded(length):
        mask = (torch.arange(length) < torch.tensor([[3], [5], [4]])).long()
        calibration = ql.calibrate(model, [{"input_ids": tokens[:, :length], "attention_mask": mask}], scope=scope)
        frame = ql.select(calibration, "int8", scope=scope).to_frame()
        return [*frame.input_scale, *frame.weight_scale]

    assert padded(8) == pytest.approx(padded(32), rel=1e-4)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_mask_function_reaches_inside_torchs_attention(batch_first):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first), torch.randn(3, 6, 8)
    mask = torch.arange(6) < torch.tensor([[2], [6], [4]])

    def forward(model, x):
        return model(x if batch_first else x.transpose(0, 1), src_key_padding_mask=~mask)

    found = [
        scales(ql.calibrate(layer, [x.where(mask[..., None], junk)], forward=forward, mask=lambda _: mask))
        for junk in (0, 50)
    ]
    assert found[0] == pytest.approx(found[1], rel=1e-5)


def test_what_stays_in_float_is_listed_with_its_reason():
    def forward(self, x):
        y = self.used(self.recurrent(x)[0])
        return nn.functional.linear(torch.einsum("btc,dc->btd", y, self.w), x[0])

    parts = {
        "used": nn.Linear(4, 4),
        "idle": nn.Linear(4, 4),
        "recurrent": nn.LSTM(4, 4),
        "w": nn.Parameter(torch.eye(4)),
    }
    plan = ql.select(ql.calibrate(Wrap(forward, **parts), torch.randn(2, 2, 4, 4).unbind()), "int8")
    assert list(plan.to_frame().layer) == ["used"]
    assert plan.skipped == {
        "recurrent.lstm0": "lstm is not supported",
        "einsum0": "einsum is not supported",
        "linear0": "its weight changes from call to call",
        "idle": "calibration never reached it",
    }
    assert plan.mac_share == pytest.approx(1 / (1 + 8 + 1 + 1))


@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (nn.ReLU(), [torch.ones(2)], "No convolution or linear layer"),
        (nn.Linear(2, 2), [], "empty"),
        (
            nn.Sequential(nn.Linear(2, 2)),
            [torch.ones(1, 2), torch.tensor([[1, torch.nan]])],
            "'0' holds NaN in calibration batch 1",
        ),
        (nn.Sequential(nn.Linear(2, 2)), [torch.tensor([[1, -torch.inf]])], "'0' holds Inf"),
        (nn.Linear(2, 2, device="meta"), [torch.ones(1, 2)], "meta device"),
        ("resnet18", [torch.ones(1, 2)], "nn.Module"),
        (nn.Linear(2, 2), 3, "iterable"),
    ],
)
def test_bad_input_names_its_cause(model, batches, message):
    with pytest.raises(ValueError, match=message):
        ql.calibrate(model, batches)


def test_a_weight_with_nan_is_refused():
    layer = nn.Linear(2, 2)
    layer.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="weight of layer '0'"):
        ql.calibrate(nn.Sequential(layer), [torch.ones(1, 2)])


def test_a_loader_that_raises_leaves_a_training_model_as_it_was():
    model, x = cnn()
    state = copy.deepcopy(model.train().state_dict())

    def loader():
        yield x
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="disk"):
        ql.calibrate(model, loader())
    assert all(tensor.equal(state[name]) for name, tensor in model.state_dict().items())
    for module in model.modules():
        assert module.training and "forward" not in vars(module)
        assert not module._forward_hooks and not module._forward_pre_hooks


def test_a_model_that_changes_its_input_sees_it_fresh():
    model = Wrap(lambda self, x: self.rest(x.mul_(2)), rest=cnn()[0])
    x = cnn()[1]
    assert scales(ql.calibrate(model, [x.clone()]))[0] == float(2 * x.abs().max() / 127)


@pytest.mark.parametrize("recipe", ["all_mixed", "mixed_fp8_r", "w4a8", "hif8_ofmr", "hif8_quantile", "nvfp4", "auto"])
def test_zeros_give_zeros(recipe):
    layer, x = nn.Linear(4, 4, bias=False), torch.zeros(3, 4)
    assert not run(ql.quantize(layer, [x], recipe), x).any()
    nn.init.zeros_(layer.weight)
    assert not run(ql.quantize(layer, [x + 1], recipe), x + 1).any()


@pytest.mark.parametrize("recipe", ["all_mixed", "mixed_fp8_r", "w4a8", "auto"])
def test_a_power_of_two_on_the_input_only_scales_the_output(recipe):
    layer, x = nn.Linear(16, 8, bias=False), torch.randn(40, 16) * torch.rand(16)
    small = x * 2.0**-20
    assert run(ql.quantize(layer, [small], recipe), small).equal(run(ql.quantize(layer, [x], recipe), x) * 2.0**-20)


def test_float16_scales_do_not_underflow():
    layer, x = nn.Linear(3, 3, bias=False).half(), torch.tensor([[0.1, 0, 0.2]]).half()
    nn.init.eye_(layer.weight)
    torch.testing.assert_close(run(ql.quantize(layer, [x], "e5m2"), x), x)


def test_more_elements_than_torch_quantile_takes():
    x = torch.rand(2**22 + 1, 4)
    plan = ql.select(ql.calibrate(nn.Linear(4, 1), [x]), "int8", input_scale="percentile", percentile=90)
    assert plan.sites[0].input.scale * 127 == pytest.approx(0.9, rel=2**-7)


@pytest.mark.parametrize("cut", [0, 7, 2050, 4000, 4099])
@pytest.mark.parametrize("threads", [1, 2])
def test_the_histogram_counts_the_same_in_numba_and_in_torch(threads, cut):
    x, fast, plain = torch.randn(4099, 17).relu() * torch.randn(17), Histogram(), Histogram()
    torch.set_num_threads(threads)
    try:
        np.testing.assert_equal(fast.add(x, cut), plain._add_with_torch(x, cut))
    finally:
        torch.set_num_threads(1)
    np.testing.assert_equal(fast.occupied(), plain.occupied())
    assert fast.occupied()[1].sum() == x.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # copied by Numba, and by torch
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2), st.booleans())
def test_patches_times_the_weight_give_the_convolution(dtype, rank, kernel, stride, padding, dilation, transposed):
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(4, 6, kernel, stride, padding, dilation=dilation, groups=2, bias=False, dtype=dtype)
    x = torch.randn(2, 4, *(5, 6, 7)[:rank], dtype=dtype)
    seen = next(iter(ql.calibrate(layer, [x], rows=10_000).sites.values()))
    expected = layer(x).movedim(1, -1).flatten(0, -2)
    torch.testing.assert_close(multiply_rows(seen.rows.values.float(), seen.matrix()), expected.float())


@pytest.mark.parametrize("options", [{"padding": "same", "dilation": 3}, {"padding": "valid"}, {"padding": (2, 0)}])
@pytest.mark.parametrize("outputs", [4, 8])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_patches_of_a_depthwise_convolution_on_one_unbatched_image(options, outputs):
    layer, x = nn.Conv2d(4, outputs, (2, 3), groups=4, bias=False, **options), torch.randn(4, 5, 9)
    seen = ql.calibrate(layer, [x]).sites[""]
    torch.testing.assert_close(multiply_rows(seen.rows.values, seen.matrix()), layer(x).flatten(1).T)


def test_the_histogram_counts_past_32_bits():
    histogram, x = Histogram(), torch.ones(2, 4)
    histogram.add(x)
    histogram._tables[1] *= 2**31 - 1  # four tables, each two short of overflowing
    histogram._in_tables *= 2**31 - 1
    histogram.add(x)
    assert histogram.occupied()[1].tolist() == [2**34]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 30))
def test_the_row_sample_is_bounded_and_ignores_how_rows_are_batched(sizes, capacity):
    def sample(parts):
        sampler = RowSampler(capacity, (0, 0))
        for part in parts:
            sampler.add(Patches(part[:, None], len(part), lambda chosen: chosen[:, None]))
        return sorted(sampler.rows().values.flatten().tolist())

    rows = torch.arange(float(sum(sizes)))
    assert sample(rows.split(sizes)) == sample([rows])
    assert len(set(sample([rows]))) == min(capacity, len(rows))


def test_two_threads_sample_the_same_rows_as_one():
    layer, batches = nn.Conv2d(16, 4, 3, padding=1), list(torch.randn(3, 2, 16, 20, 20))
    alone = ql.calibrate(layer, batches).sites[""].rows
    torch.set_num_threads(2)
    try:
        assert ql.calibrate(layer, batches).sites[""].rows.values.equal(alone.values)
    finally:
        torch.set_num_threads(1)


def test_rare_large_rows_are_kept_and_weighted_without_bias():
    x = torch.randn(20_000, 8)
    x[::2000] *= 100
    rows = ql.calibrate(nn.Linear(8, 2), x.split(1000), rows=256).sites[""].rows
    energies = rows.values.square().sum((1, 2))
    assert (energies > 5000).sum() == 10
    assert float(rows.shares @ energies) == pytest.approx(float(x.square().sum(1).mean()), rel=0.05)
    assert float(rows.shares.sum()) == pytest.approx(1, rel=0.15)
    assert (energies[rows.is_uniform] > 5000).sum() <= 1


def test_a_mask_hides_only_the_tokens_that_it_belongs_to():
    """The queries are as many as the masked tokens, and their largest value lies where those have padding."""

    def attend(self, tokens, attention_mask, queries):
        return self.of_queries(queries).sum() + self.of_tokens(tokens).sum()

    model = Wrap(attend, of_queries=nn.Linear(4, 4), of_tokens=nn.Linear(4, 4))
    model.forward = lambda input_ids, attention_mask: attend(model, input_ids[..., None].expand(2, 5, 4), None, queries)
    tokens, queries = torch.ones(2, 5), torch.ones(2, 5, 4)
    tokens[:, -1] = queries[:, -1] = 9
    sites = ql.calibrate(model, [{"input_ids": tokens, "attention_mask": tokens < 9}]).sites
    assert (sites["of_tokens"].input.peak, sites["of_queries"].input.peak) == (1, 9)
