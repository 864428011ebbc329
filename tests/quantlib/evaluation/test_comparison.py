import pandas as pd
import pytest
import torch
import transformers
from torch import nn

import quantlib as ql

from ..support import Wrap, cnn, gpt, relative_error, run


def is_right(output, batch):
    return output.argmax(1) == batch[1]


@pytest.fixture
def labelled():
    model, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 5)), torch.randn(900, 32)
    return (
        model,
        x[:100].split(25),
        list(zip(x[100:].split(100), run(model, x[100:]).argmax(1).split(100), strict=True)),
    )


def test_each_column_equals_its_plain_definition(labelled):
    model, calibration, evaluation = labelled
    table = ql.compare(model, ["int8", "int3"], calibration, iter(evaluation), is_right, tolerance=0.05)
    assert isinstance(table, pd.DataFrame) and list(table.index) == ["fp32", "int8", "int3"] and model.training
    x = torch.cat([batch[0] for batch in evaluation])
    exact, own = run(model, x), run(ql.quantize(model, calibration, "int3"), x)
    kl = nn.functional.kl_div(own.log_softmax(1), exact.log_softmax(1), reduction="batchmean", log_target=True)
    agreement = float((own.argmax(1) == exact.argmax(1)).double().mean())
    expected = {"kl": float(kl), "output_error": 100 * relative_error(own, exact), "agreement": 100 * agreement}
    expected |= {"score": agreement, "delta": agreement - 1}
    assert table.loc["int3", list(expected)].to_dict() == pytest.approx(expected, rel=1e-3)
    assert table.delta_low["int3"] < table.delta["int3"] < table.delta_high["int3"] < 0
    assert table.choice == "int8" and repr(table).endswith(table.answer) and "per_channel" in table.answer
    assert table.plans["int3"] == ql.plan_of(ql.quantize(model, calibration, "int3"))


@pytest.mark.parametrize("recipe", ["int4", "auto", "nvfp4"])
def test_megabytes_are_those_of_the_saved_file(recipe, tmp_path):
    model, x = nn.Sequential(nn.Embedding(300, 512), nn.Linear(512, 2048), nn.Linear(2048, 9)), torch.arange(64)
    table = ql.compare(model, recipe, [x], [x])
    ql.save_quantized(ql.apply(model, table.plans[recipe]), tmp_path / "model")
    assert table.megabytes[recipe] == pytest.approx((tmp_path / "model").stat().st_size / 1e6, rel=0.01)


def test_a_few_samples_that_all_agree_still_give_a_wide_interval(labelled):
    model, calibration, [(x, y), *_] = labelled
    table = ql.compare(model, ["auto"], calibration, [(x[:8], y[:8])], is_right)
    assert table.delta["auto"] == 0 and table.delta_low["auto"] < -0.3 and "cannot tell" in table.answer


def test_a_loss_is_judged_the_other_way_round(labelled):
    def loss(output, batch):
        return nn.functional.cross_entropy(100 * output, batch[1], reduction="none")

    assert ql.compare(labelled[0], ["int2"], *labelled[1:], loss, greater_is_better=False).choice is None


def test_seeds_widen_the_interval(labelled):
    model, calibration, evaluation = labelled
    calibration = [*calibration[:3], 5 * calibration[3]]
    one, five = (ql.compare(model, "int4", calibration, evaluation, is_right, seeds=n).loc["int4"] for n in (1, 5))
    assert five.delta_high - five.delta_low > 1.5 * (one.delta_high - one.delta_low)


def test_padding_counts_for_nothing():
    model, tokens = gpt()
    padded = {"input_ids": nn.functional.pad(tokens, (0, 9)), "attention_mask": (torch.arange(16) < 7).expand(6, 16)}
    plain, masked = (ql.compare(model, "int4", [tokens], [batch]) for batch in (tokens, padded))
    pd.testing.assert_frame_equal(pd.DataFrame(plain), pd.DataFrame(masked), rtol=1e-3)


def test_features_get_a_cosine_and_no_kl():
    config = transformers.BertConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    model, tokens = transformers.BertModel(config).eval(), torch.randint(99, (4, 6))
    table = ql.compare(model, "int3", [tokens], [tokens])
    own, exact = (run(m, tokens).last_hidden_state for m in (ql.apply(model, table.plans["int3"]), model))
    assert table.kl.isna().all()
    assert table.cosine["int3"] == pytest.approx(100 * float(torch.cosine_similarity(own, exact, -1).mean()))


def test_changed_options_show_in_the_label():
    model, x = cnn()
    table = ql.compare(model, ["int8", ql.get_recipe("int8", per_channel=True)], [x], [x])
    assert list(table.index) == ["fp32", "int8", "int8 (per_channel=true)"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metric": lambda output, batch: output.mean()}, "one value per sample"),
        ({"evaluation_batches": []}, "no evaluation data"),
        ({"recipes": ["int8", "itn4"]}, "Did you mean"),
        ({"recipes": ["fp32"]}, "at least one recipe"),
        ({"tolerance": -1}, "from 0 up"),
        ({"model": Wrap(lambda self, x: self.layer(x).argmax(1), layer=nn.Linear(4, 4))}, "no floating-point"),
    ],
)
def test_bad_input_is_refused_before_calibration(change, message):
    never = (pytest.fail("it began to calibrate") for _ in "1")
    arguments = {"model": nn.Linear(4, 4), "recipes": ["int8"], "evaluation_batches": [torch.randn(3, 4)]}
    with pytest.raises(ValueError, match=message):
        ql.compare(calibration_batches=never, **arguments | change)
