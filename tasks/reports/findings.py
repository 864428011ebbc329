"""What a table shows at a glance: each row's best cells, and one sentence on them."""

from collections import Counter
from collections.abc import Mapping

from ..metrics.scores import LOWER_IS_BETTER, headline
from ..store import Result

Cells = Mapping[str, Result]  # by column


def _extremes(cells: Cells, is_best: bool) -> list[str]:
    """The columns that share the best or the worst score. FP32 does not compete, and if all tie there are none."""
    scores = {label: own["scores"][headline(own)]["value"] for label, own in cells.items() if own["format"] != "fp32"}
    if len({*scores.values()}) < 2:
        return []
    wants_least = (headline(next(iter(cells.values()))) in LOWER_IS_BETTER) == is_best
    extreme = (min if wants_least else max)(scores.values())
    return [label for label, score in scores.items() if score == extreme]


def best_of(cells: Cells) -> list[str]:
    return _extremes(cells, True)


def joined(names: list[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def finding(rows: list[Cells]) -> str:
    clauses = []
    for word in ("best", "worst"):
        if not (counts := Counter(label for cells in rows for label in _extremes(cells, word == "best"))):
            return ""
        most = max(counts.values())
        leaders = [label for label, count in counts.items() if count == most]
        where = f" in {most} of {len(rows)} rows" if len(rows) > 1 else ""
        clauses.append(f"{joined(leaders)} {'scores' if len(leaders) == 1 else 'score'} {word}{where}")
    return f"{'; '.join(clauses)}. The intervals say which differences are more than chance."


def of_frontier(rows: list[Cells]) -> str:
    """How often a plan for some budget is at once no larger than a uniform format, and nearer to FP32."""
    beaten = []
    for cells in rows:
        own = [result for result in cells.values() if result["format"] != "fp32" and "kl" in result["scores"]]
        points = [(result["megabytes"], result["scores"]["kl"]["value"], "bits" in result["recipe"]) for result in own]
        plans = [(size, kl) for size, kl, has_budget in points if has_budget]
        uniform = [(size, kl) for size, kl, has_budget in points if not has_budget]
        beaten += [any(own_size <= size and own_kl < kl for own_size, own_kl in plans) for size, kl in uniform]
    cases = f"{sum(beaten)} of {len(beaten)} cases"
    return f"In {cases}, a uniform format has more KL than a budget's plan that is no larger." if beaten else ""
