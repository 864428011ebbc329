"""What the runner does: one model in one format, or a table."""

import copy
import shlex
import sys
import traceback
from collections.abc import Iterable

from omegaconf import DictConfig, OmegaConf, open_dict

from quantlib.recipes import Recipe, get_recipe, several

from .. import settings
from ..data.glue import task_name
from ..engine.experiment import Experiment
from ..engine.results import results_of
from ..errors import Unavailable, first_line
from ..reports import frames, page, tables
from ..store import Store


def single(cfg: DictConfig) -> None:
    settings.check(cfg)
    recipes, store = [get_recipe("fp32"), settings.recipe_from(cfg)], Store(cfg.output)
    _check_options(recipes)
    if settings.exports(cfg):
        from ..engine.exporting import check_export

        check_export(cfg, recipes[1])
    experiment = Experiment.of(cfg)
    found = results_of(experiment, recipes, store)
    results = {recipe.name: result for recipe, result in zip(recipes, found, strict=True) if result}
    frames.write_results(store)
    print(tables.comparison(results))
    print(f"\nResults: {store.folder / 'results.csv'}")
    name = results[recipes[1].name]["id"]
    if not recipes[1].is_float:
        print(f"Plan:    {store.plan_path(name)}")
        print(f"Report:  {page.write(store, results)}")
    if settings.exports(cfg):
        from ..engine.exporting import export

        for path in export(experiment, name, store):
            print(f"Model:   {path}")


def _check_options(recipes: Iterable[Recipe]) -> None:
    """Before any download. The check needs torch, so a recipe as it is built in goes without."""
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
            settings.check(own)
            rows.append((task_name(task) if task else str(own.model.label), own))
    return rows


def table(cfg: DictConfig, compute: bool = True) -> None:
    rows, store, failures = [], Store(cfg.output), []
    recipes = {label: settings.recipe_from(cfg, column) for label, column in settings.plain(cfg.table.columns).items()}
    if settings.exports(cfg):
        raise ValueError("export= saves one model. Run it with model= and format=, not with a table.")
    if any(value is not None for key, value in cfg.format.items() if key != "name"):
        _check_options(recipes.values())
    wanted = checked_rows(cfg)
    if cfg.row is not None and wanted and cfg.row not in range(len(wanted)):
        raise ValueError(f"row must be from 0 to {len(wanted) - 1}, not {cfg.row!r}.")
    for name, own in wanted if cfg.row is None else wanted[cfg.row :][:1]:
        rows.append(row := tables.Row(name, own.model.task))
        try:
            experiment = Experiment.of(own)
            found = results_of(experiment, list(recipes.values()), store, compute)
            row.results = {label: result for label, result in zip(recipes, found, strict=True) if result}
            if len(row.results) < len(recipes):
                raise ValueError("its job did not finish; run the command again")
            page.write(store, row.results)
        except Unavailable as error:
            row.reason = first_line(error)
        except Exception as error:  # the other rows are still worth having
            if not isinstance(error, ValueError | OSError):
                traceback.print_exc()
            row.reason = f"Failed: {first_line(error)}"
            failures.append(f"{name}: {first_line(error)}")
        if compute:
            print(f"{name}: {row.reason or 'done'}", file=sys.stderr)
    frames.write_results(store)
    if cfg.row is None:
        print(tables.write(store.folder, settings.plain(cfg.table), rows, _command(cfg.table.name)))
    if failures:
        raise ValueError(f"{len(failures)} of {len(rows)} rows failed. {failures[0]}")


def _command(table: str) -> str:
    """How to get this table again, without what belongs to one machine."""
    local = ("-", "hydra", "table=", "output=", "row=", "data.root=", "weights=", "workers=")
    arguments = " ".join(word for word in sys.argv[1:] if not word.lstrip("+").startswith(local))
    return f"make {table}" + (f" ARGS={shlex.quote(arguments)}" if arguments else "")
