"""Serve results from the store, and compute those that it lacks. Only computing imports torch."""

import sys

from quantlib.recipes import Recipe, get_recipe

from .. import digests
from ..errors import listed
from ..store import Result, Store
from .code import Imports
from .experiment import Experiment


def results_of(
    experiment: Experiment, recipes: list[Recipe], store: Store, compute: bool = True
) -> list[Result | None]:
    """FP32 is always stored too."""
    wanted = list({experiment.name(recipe): recipe for recipe in (get_recipe("fp32"), *recipes)}.values())
    imports = None
    if experiment.inputs["model_code"]:
        imports = Imports(store.folder / "imports" / f"{digests.of_data(experiment.cfg.model.label)}.json")
        experiment = experiment.with_inputs(model_imports=imports.digest())
    # Only torch knows what `auto` means here, so it takes the results of whichever device has them.
    devices = ["cuda", "cpu"] if experiment.cfg.device == "auto" else [experiment.cfg.device.partition(":")[0]]
    on_each_device = [experiment.with_inputs(device=device) for device in devices]
    found = [(own, _missing(own, wanted, store)) for own in on_each_device]
    experiment, missing = min(found, key=lambda pair: len(pair[1]))
    if compute and missing:
        experiment = _compute(experiment, wanted, store, imports)
    return [store.get(experiment.name(recipe)) for recipe in recipes]


def _missing(experiment: Experiment, recipes: list[Recipe], store: Store) -> list[Recipe]:
    return [recipe for recipe in recipes if not store.is_whole(experiment.name(recipe))]


def _compute(experiment: Experiment, recipes: list[Recipe], store: Store, imports: Imports | None) -> Experiment:
    """Returns the experiment with the inputs that only a running model shows."""
    from .evaluation import evaluate
    from .planning import run_once
    from .tasks import build_task

    task = build_task(experiment)
    experiment = experiment.with_inputs(device=task.device.type)
    if imports:
        run_once(task)  # a forward pass may import more
        imports.add_loaded()
        experiment = experiment.with_inputs(model_imports=imports.digest())
    if missing := _missing(experiment, recipes, store):
        for reason in dict.fromkeys(filter(None, (_reason(experiment, recipe, store) for recipe in missing))):
            print(f"{experiment.cfg.model.label}: computing again, since {reason}.", file=sys.stderr)
        evaluate(experiment, task, missing, store)
    return experiment


def _reason(experiment: Experiment, recipe: Recipe, store: Store) -> str | None:
    """Why no stored result of this model, data and recipe will do. None if there is none."""
    if store.get(experiment.name(recipe)):
        return f"the plan of {recipe.name} is missing or has been changed"
    earlier = [result for result in store.named(experiment.prefix(recipe)) if result["recipe"] == recipe.describe()]
    if not earlier:
        return None
    if "inputs" not in earlier[-1]:
        return "an earlier release made the stored result"
    now, then = experiment.inputs, earlier[-1]["inputs"]
    changed = [name for name in now | then if now.get(name) != then.get(name)]
    return f"the stored result has another {listed(changed)}"
