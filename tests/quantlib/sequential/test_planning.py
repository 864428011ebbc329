import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib import pipeline

from ..support import LAYOUTS, Wrap, cnn, language_model, run


def by_layer(plan):
    """An expert that only a later batch reaches comes last in one plan, and with its block in the other."""
    return ql.Plan(**vars(plan) | {"sites": tuple(sorted(plan.sites, key=lambda site: site.layer))})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("recipe", "options"), [("auto", {"scope": "kv_cache"}), ("w4a16", {"group_size": 32, "exclude": "*.1.mlp"})]
)
def test_block_by_block_gives_the_plan_of_the_whole_model(layout, recipe, options):
    model, tokens = language_model(layout, blocks=3)
    masks = torch.arange(24) < torch.tensor([1, 24, 9, 24, 17, 24, 24, 5])[:, None]
    batches = [
        {"input_ids": x, "attention_mask": mask}
        for x, mask in zip(tokens.split([1, 3, 4]), masks.split([1, 3, 4]), strict=True)
    ]
    before = run(model, tokens)
    whole, by_block = (ql.quantize(model, batches, recipe, rows=40, by_block=on, **options) for on in (False, True))
    assert by_layer(ql.plan_of(by_block)) == by_layer(ql.plan_of(whole))
    assert run(by_block, tokens).equal(run(whole, tokens)) and run(model, tokens).equal(before)


def test_the_exhaustive_search_and_layers_around_the_blocks():
    blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x).relu_()
        return self.last(x)

    model, batches = Wrap(forward, first=nn.Linear(4, 8), blocks=blocks, last=nn.Linear(8, 2)), torch.randn(3, 9, 4)
    plans = [ql.quantize(model, [*batches], search="exhaustive", by_block=on).quantlib_plan for on in (False, True)]
    assert plans[0] == plans[1] and len(plans[0].sites) == 5


def skipping(self, x):
    first = self.blocks[0](x)
    return self.blocks[2](self.blocks[1](first) + first)


def test_a_block_that_reads_an_earlier_one_is_refused_or_by_default_runs_whole(monkeypatch):
    model, x = Wrap(skipping, blocks=nn.ModuleList(nn.Linear(8, 8) for _ in range(3))), torch.randn(9, 8)
    with pytest.raises(ValueError, match="NaN"):
        ql.quantize(model, [x], "int8", by_block=True)
    expected = ql.plan_of(ql.quantize(model, [x], "int8"))
    monkeypatch.setattr(pipeline, "_is_large_language_model", lambda _: True)
    assert ql.plan_of(ql.quantize(model, iter([x]), "int8")) == expected


def test_mistakes_show_before_any_block_runs():
    with pytest.raises(ValueError, match="no one list of blocks"):
        ql.quantize(cnn()[0], [cnn()[1]], by_block=True)
    model, tokens = language_model()
    with pytest.raises(ValueError, match="No layer matches"):
        ql.quantize(model, [tokens], exclude="*.mpl", by_block=True, forward=lambda *_: pytest.fail("it ran"))
