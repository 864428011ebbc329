"""Publishing, the claims and the figures."""

import re
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from quantlib_tasks.reports import claims, publish, verdicts

from ..runner_support import quantlib_run, write_model_file


@pytest.mark.parametrize(
    ("published", "low", "high", "expected"),
    [
        (4, 3, 5, "reproduced"),
        (-4, -5, -3, "reproduced"),
        (4, 1, 2, "same direction"),
        (4, -1, 5, "too close to call"),
        (0, -1, 1, "too close to call"),
        (4, -1, 1, "contradicted"),
        (4, -3, -1, "contradicted"),
        (0, 1, 2, "contradicted"),
    ],
)
def test_the_verdict_rule(published, low, high, expected):
    assert verdicts.verdict(published, low, high) == expected


def test_published_tables_carry_their_records_and_feed_the_claims(colours):
    for model in ("resnet50", "mobilenetv2"):
        write_model_file(model)
    tables = ["table2", "table4", "table5", "figures", "differences", "seeds"]
    for table in tables:
        quantlib_run(
            f"table={table}", "table.models=[resnet50.yaml,mobilenetv2.yaml]", "data.path=photos", "eval.resamples=20"
        )
    publish.publish(Path("outputs"), tables)
    assert all(Image.open(f"results/figure{number}.png").width > 900 for number in (3, 4, 5))
    found = {claim.claim: claim for claim in claims.claims(Path("results"))}
    # Every recipe names these colours without a mistake.
    _, published, ours, verdict, _ = found["mixed_fp8 minus int8, mobilenetv2"]
    assert (published, ours[:7], verdict) == ("+3.99", "+0.00 [", "too close to call")
    assert "mixed_fp8 minus int8, resnet50, 3 calibrations" in found
    pooled = pd.read_csv("results/seeds.csv").query("row == 'resnet50' and column == 'INT8' and metric == 'kl'")
    reread = publish.table_results(Path("results"), "seeds")["resnet50"]["INT8"]["scores"]["kl"]
    assert all(reread[key] == pytest.approx(pooled[key].item()) for key in ("value", "delta_low", "delta_high"))
    assert found["all_mixed minus int8, detection"].verdict.startswith("not tested")
    page = claims.write(Path("results")).read_text()
    assert re.search(r"mobilenetv2 *\| Mixed FP8\(r\), log step *\| \+0.00 \[-", page)
    quantlib_run(*colours, "table=table2", "data=sample")
    with pytest.raises(ValueError, match="embedded sample"):
        publish.publish(Path("outputs"), ["table2"])
