"""Serve results from the store, and compute those that it lacks. Only computing imports torch."""

from quantlib.recipes import Recipe, get_recipe

from ..store import Result, Store
from .experiment import Experiment


def results_of(
    experiment: Experiment, recipes: list[Recipe], store: Store, compute: bool = True
) -> list[Result | None]:
    """FP32 is always stored too."""
    wanted = {experiment.name(recipe): recipe for recipe in (get_recipe("fp32"), *recipes)}
    missing = [recipe for name, recipe in wanted.items() if not store.path(name).exists()]
    if compute and missing:
        from .evaluation import evaluate

        evaluate(experiment, missing, store)
    return [store.get(experiment.name(recipe)) for recipe in recipes]
