from pathlib import Path

from ..runner_support import quantlib_run, scores


def test_a_users_text_stays_text(colours):
    label = "=1+<script>alert(1)</script>|*x*_%"
    quantlib_run(*colours, f"model.label='{label}'", "table=table4", "table.columns={FP32:fp32}")
    assert set(scores().model) == {f"'{label}"}
    assert "<script>" not in next(Path("outputs/reports").glob("*.html")).read_text()
    assert r"\<script\>alert(1)\</script\>\|\*x\*\_%" in Path("outputs/table4.md").read_text()
    assert r"\_\%" in Path("outputs/table4.tex").read_text()


def test_the_report_stands_alone_and_shows_each_layer(colours):
    quantlib_run(*colours, "format=e3m4")
    page = next(Path("outputs/reports").glob("*.html")).read_text()
    assert 'href="#grid-e3m4"' in page and 'id="grid-e3m4"' in page and "All 1 quantized layers" in page
    assert "http" not in page and page.count(" src=") == page.count(' src="data:') == 1
    assert page.index('class="answer"') < page.index("Accuracy against size") < page.index("Damage is measured on")


def test_a_recipe_with_changed_options_is_not_labelled_as_the_plain_one(colours, capsys):
    quantlib_run(*colours, "format=int8", "format.per_channel=true")
    for text in (capsys.readouterr().out, next(Path("outputs/reports").glob("*.html")).read_text()):
        assert "int8 (per_channel=true)" in text
