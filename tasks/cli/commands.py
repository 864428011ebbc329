"""What the runner does: one model in one format or several, or a table."""

import copy
import shlex
import shutil
import subprocess
import sys
import traceback
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from quantlib.evaluation.answer import labelled
from quantlib.recipes import Recipe, get_recipe, several

from .. import settings
from ..data.glue import task_name
from ..engine.damage import with_damage
from ..engine.experiment import Experiment
from ..engine.questions import check_questions, with_zero_shot
from ..engine.seeds import results_over_seeds
from ..errors import Unavailable, first_line
from ..reports import comparison, frames, page, tables, zero_shot
from ..store import Result, Store
from . import gating


def single(cfg: DictConfig) -> None:
    settings.check(cfg)
    recipes, store = _recipes(cfg), Store(cfg.output)
    experiment = Experiment.of(cfg)
    baseline = gating.read_baseline(experiment, list(recipes))
    check_questions(experiment)
    if settings.exports(cfg):
        from ..engine.exporting import rehearse

        rehearse(experiment)
    found = results_over_seeds(experiment, list(recipes.values()), store)
    results = {label: with_damage(experiment, own, store) for label, own in zip(recipes, found, strict=True) if own}
    results = with_zero_shot(experiment, results, store)
    frames.write_results(store)
    comparison.write_csv(store.folder / "comparison.csv", results)
    print(f"{comparison.as_text(results)}\n")
    for name, path in _saved(experiment, results, store):
        print(f"{name + ':':<9}{path}")
    if answer := comparison.answer_to(results, cfg.tolerance):
        print(f"\n{answer.text}")
    if not gating.apply_gate(experiment, results, baseline):
        sys.exit(gating.FAILED)


def _recipes(cfg: DictConfig) -> dict[str, Recipe]:
    """By label, with FP32 first."""
    names = [None] if cfg.formats is None else [str(name) for name in several(cfg.formats)]
    if not names:
        raise ValueError("formats= needs at least one format, as in formats=[int8,auto].")
    columns: list[Any] = []
    for name in names:
        has_budgets = OmegaConf.is_list(cfg.format.bits) and (name or "auto").lower() == "auto"
        named = {"name": name} if name else {}
        columns += [named | {"bits": bits} for bits in cfg.format.bits] if has_budgets else [name]
    recipes = labelled([settings.recipe_from(cfg, column) for column in columns])
    _check_options(cfg, recipes.values())
    if settings.exports(cfg):
        from ..engine.exporting import check_export

        check_export(cfg, list(recipes.values()))
    return {"fp32": get_recipe("fp32"), **recipes}


def _saved(experiment: Experiment, results: dict[str, Result], store: Store) -> Iterator[tuple[str, Path | str]]:
    yield "Table", store.folder / "comparison.csv"
    yield "Results", store.folder / "results.csv"
    if experiment.cfg.lm.tasks:
        path = store.folder / "zero_shot.csv"
        frames.write_csv(path, zero_shot.long_form({experiment.cfg.model.label: results}))
        yield "Answers", path
    names = [result["id"] for result in comparison.quantized(results).values()]
    yield from (("Plan", store.plan_path(name)) for name in names)
    if names:
        yield "Report", page.write(store, results, experiment.cfg.tolerance)
    if settings.exports(experiment.cfg):
        from ..engine.exporting import export

        for path, finding in export(experiment, next(iter(comparison.quantized(results).values())), store):
            yield "Model", path
            if finding:
                yield "Runs", finding


def _check_options(cfg: DictConfig, recipes: Collection[Recipe]) -> None:
    """Before any download. The check needs torch, so a recipe as it is built in goes without."""
    if settings.has_budget(cfg) and not any(recipe.has_budget or recipe.input_bits for recipe in recipes):
        raise ValueError("format.bits, format.max_drop and format.input_bits need auto among the formats.")
    for recipe in recipes:
        if recipe.changes():
            from quantlib.selection import check_recipe

            check_recipe(recipe)


def checked_rows(cfg: DictConfig) -> list[tuple[str, DictConfig]]:
    """Each row's name and configuration. What the user has set under `model` goes to every row."""
    base, chosen = settings.read_yaml("config")["model"], OmegaConf.to_container(cfg.model)
    assert isinstance(chosen, dict)
    default = base | settings.model_options(settings.DEFAULT_MODEL)
    changed = {key: value for key, value in chosen.items() if value != default.get(key)}
    models = several(cfg.table.models)
    if changed.keys() & {"label", "name"}:
        # `model=` names the only row, which may be a model of the user's own.
        models, base, changed = (None,), chosen, {}
    elif changed and len(models) > 1:
        raise ValueError(f"model.{next(iter(changed))} cannot hold for every row. Pick one with table.models=[NAME].")
    rows = []
    for model in models:
        options = {} if model is None else settings.model_options(str(model))
        for task in several(cfg.table.get("glue_tasks")):
            own = copy.deepcopy(cfg)
            with open_dict(own):
                own.model = OmegaConf.merge(base, options, changed)
                if task:
                    own.glue.task = task_name(task)
                if own.lm.tasks is None:
                    own.lm.tasks = cfg.table.get("zero_shot", {}).get(own.model.label)
            settings.check(own)
            rows.append((task_name(task) if task else str(own.model.label), own))
    return rows


def table(cfg: DictConfig, compute: bool = True) -> None:
    rows, store, failures = [], Store(cfg.output), []
    recipes = {label: settings.recipe_from(cfg, column) for label, column in settings.plain(cfg.table.columns).items()}
    if settings.exports(cfg):
        raise ValueError("export= saves one model. Run it with model= and format=, not with a table.")
    if gating.is_on(cfg):
        raise ValueError("The gate checks one model. Run it with model= and format=, not with a table.")
    if any(value is not None for key, value in cfg.format.items() if key != "name"):
        _check_options(cfg, recipes.values())
    wanted = checked_rows(cfg)
    if wanted and not recipes:
        raise ValueError(
            f"{cfg.table.name} has no columns to run a model in. Leave out the model, or pick another table."
        )
    if cfg.row is not None and wanted and cfg.row not in range(len(wanted)):
        raise ValueError(f"row must be from 0 to {len(wanted) - 1}, not {cfg.row!r}.")
    for name, own in wanted if cfg.row is None else wanted[cfg.row :][:1]:
        rows.append(row := tables.Row(name, own.model.task))
        try:
            experiment = Experiment.of(own)
            check_questions(experiment)
            found = results_over_seeds(experiment, list(recipes.values()), store, compute)
            row.results = {label: result for label, result in zip(recipes, found, strict=True) if result}
            if len(row.results) < len(recipes):
                raise ValueError("its job did not finish; run the command again")
            row.results = with_zero_shot(experiment, row.results, store)
            page.write(store, row.results, cfg.tolerance)
        except Unavailable as error:
            row.reason, row.remedy = first_line(error), error.remedy
        except Exception as error:  # the other rows are still worth having
            if not isinstance(error, ValueError | OSError):
                traceback.print_exc()
            row.reason = row.remedy = f"Failed: {first_line(error)}"
            failures.append(f"{name}: {first_line(error)}")
        if compute and not row.reason:
            print(f"{name}: done", file=sys.stderr)
    frames.write_results(store)
    if cfg.row is None:
        print(tables.write(store.folder, settings.plain(cfg.table), rows, command_for(cfg.table.name)))
    elif rows and rows[0].reason and not failures:
        print(f"{rows[0].name}: {rows[0].reason}", file=sys.stderr)
    if failures:
        raise ValueError(f"{len(failures)} of {len(rows)} rows failed. {failures[0]}")


def command_for(table: str) -> str:
    """How to get this table again, without what belongs to one machine."""
    local = ("-", "hydra", "table=", "output=", "row=", "data.root=", "weights=", "workers=", "liberty=")
    arguments = " ".join(word for word in sys.argv[1:] if not word.lstrip("+").startswith(local))
    liberty = " liberty=FILE" * any(word.startswith("liberty=") for word in sys.argv)
    return f"make {table}{liberty}" + (f" ARGS={shlex.quote(arguments)}" if arguments else "") + _commit()


def _commit() -> str:
    """In a clone, as a shell's comment. It holds for every cell, since the store serves no other code's results."""
    root = Path(__file__).resolve().parents[2]
    if not ((root / ".git").exists() and shutil.which("git")):
        return ""
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True, check=False
    )
    return f" # at commit {described.stdout.strip()}" if described.stdout else ""
