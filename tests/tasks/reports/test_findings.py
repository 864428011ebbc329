from quantlib_tasks.reports import findings, tables


def row(metric, **scores):
    shared = {"data": "imagenet", "task": "classification", "n_eval": 1000}
    return {
        name: shared | {"format": name, "scores": {metric: {"value": value}}, "resampled": {metric: [value] * 20}}
        for name, value in scores.items()
    }


def test_the_finding_follows_each_metrics_direction_and_leaves_fp32_out():
    rows = [row("top1", fp32=80, a=79, b=70), row("perplexity", fp32=9, a=10, b=12), row("top1", fp32=9, a=8, b=8)]
    assert [*map(findings.best_of, rows)] == [["a"], ["a"], []]
    assert findings.finding(rows).startswith("a scores best in 2 of 3 rows; b scores worst in 2 of 3 rows.")


def test_one_collapse_does_not_move_the_median():
    rows = [row("top1", fp32=80, int8=score) for score in (0, 78, 79)]
    assert tables.median_gap(*([own[name] for own in rows] for name in ("int8", "fp32")))["delta"] == -2


def test_a_plan_beats_a_uniform_format_only_in_both_size_and_kl():
    sizes = {"plan": 5, "larger": 6, "smaller": 4}
    cells = row("kl", plan=0.1, larger=0.2, smaller=0.3)
    cells = {name: own | {"megabytes": sizes[name], "recipe": {}} for name, own in cells.items()}
    cells["plan"]["recipe"] = {"bits": 4}
    assert findings.of_frontier([cells]).startswith("In 1 of 2 cases")


def test_a_note_that_several_formats_share_is_said_once():
    cells = {name: {"format": name, "notes": [f"{name} skips the head.", "A subset."]} for name in ("a", "b", "c")}
    assert tables.notes_of(cells) == ["Each of a, b and c skips the head.", "A subset."]
    assert tables.notes_of({"a": cells["a"]}) == cells["a"]["notes"]
