"""How often `make regress` catches a planted fault, with its checks of single layers left out."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import quantlib as ql
from quantlib.evaluation.intervals import bootstrap
from quantlib_tasks.cli import regress
from quantlib_tasks.engine.planning import plans_for
from quantlib_tasks.engine.records import record_of
from quantlib_tasks.engine.tasks import build_task
from quantlib_tasks.reports import baselines
from quantlib_tasks.task import Outcome

TRIALS = 10


def _noisier(output: Any, reference: Any, chance: random.Random) -> Any:
    """With three times the error's energy added, from other samples, tokens or pixels: that doubles the error."""
    if not isinstance(output, Tensor):  # a detector's predictions
        pairs = zip(output, reference, strict=True)
        return [replace(a, query_logits=_noisier(a.query_logits, b.query_logits, chance)) for a, b in pairs]
    axis = -1 if output.ndim == 4 else -2
    borrowed = (output - reference).roll(chance.randrange(1, output.shape[axis]), axis)
    return output + chance.choice([-1, 1]) * 3**0.5 * borrowed


def _three_points_worse(task: Any, outcomes: list[Outcome], chance: random.Random) -> list[Outcome]:
    """Only predictions change, so that the output's error gives nothing away."""
    truth = task.output_of_class[task.labels] if hasattr(task, "output_of_class") else task.labels
    right = [number for number, outcome in enumerate(outcomes) if outcome["prediction"] == truth[number]]
    spoiled = set(chance.sample(right, round(0.03 * len(outcomes))))
    return [own | {"prediction": own["prediction"] ^ (number in spoiled)} for number, own in enumerate(outcomes)]


@torch.no_grad()
def _outcomes(task: Any, model: nn.Module, chance: random.Random) -> list[list[Outcome]]:
    """FP32's, the model's, and the model's with its error doubled in each trial."""
    samples, found = task.splits.evaluation, {}
    groups = task.groups(samples)
    for group, batch in zip(groups, task.batches(samples, groups), strict=True):
        reference, output = task.predict(task.model, batch), task.predict(model, batch)
        outputs = [reference, output, *(_noisier(output, reference, chance) for _ in range(TRIALS))]
        by_output = [task.outcomes([samples[number] for number in group], batch, own, reference) for own in outputs]
        found.update(zip(group, zip(*by_output, strict=True), strict=True))
    return [list(own) for own in zip(*(found[number] for number in sorted(found)), strict=True)]


def _rates(model: str) -> dict[str, Any]:
    experiment, chance = regress.experiment_for(model), random.Random(0)
    task, recipe = build_task(experiment), ql.get_recipe(regress.CASES[model].scored.split()[0])
    [(_, plan, *_)] = plans_for(task, [recipe])
    exact, sound, *noisier = _outcomes(task, ql.apply(task.model, plan), chance)
    baseline = baselines.read(regress.baseline_path(model, experiment))
    baseline["results"] = {name: baseline["results"][name] for name in ("fp32", recipe.name)}

    def scores_of(outcomes: list[Outcome]) -> Any:
        return bootstrap(partial(task.score, outcomes), len(outcomes), task.cfg.eval.resamples)

    def fails(outcomes: list[Outcome]) -> bool:
        results = {
            "fp32": record_of(experiment, task, ql.get_recipe("fp32"), reference, reference, {}),
            recipe.name: record_of(experiment, task, recipe, scores_of(outcomes), reference, {}),
        }
        return any(check.has_failed for check in regress.gate_checks(experiment, results, baseline))

    reference = scores_of(exact)
    falls = [_three_points_worse(task, sound, chance) for _ in range(TRIALS)] if "prediction" in sound[0] else []
    caught = {"3-point fall": [*map(fails, falls)], "doubled error": [*map(fails, noisier)]}
    shown = {fault: f"{sum(own)} of {len(own)}" if own else "" for fault, own in caught.items()}
    is_sharp = all(sum(own) >= 0.9 * len(own) for own in caught.values())
    return {"model": model, "recipe": recipe.name, **shown, "met": is_sharp and not fails(sound)}


def run() -> Iterator[dict[str, Any]]:
    return map(_rates, regress.CASES)
