"""`make hardware`: the area, delay and energy of each unit, and the accuracy of real models on it."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
from omegaconf import DictConfig, OmegaConf, open_dict

from quantlib.mac import Unit
from quantlib.recipes import Recipe, several

from .. import settings
from ..engine.experiment import Experiment
from ..engine.results import results_of
from ..engine.tasks import build_task
from ..errors import Unavailable
from ..metrics.readings import READINGS, name_of
from ..metrics.scores import headline
from ..reports import hardware, tables
from ..store import Store
from .commands import command_for
from .launching import launch
from .process import prepare_process

_ALIGNED = Unit(summation="aligned")


def _on_model(cfg: DictConfig, model: str, unit: Unit = _ALIGNED) -> Experiment:
    with open_dict(own := copy.deepcopy(cfg)):
        own.model = OmegaConf.merge(settings.read_yaml("config")["model"], settings.model_options(model))
        own.backend, own.unit, own.eval.limit = "mac", asdict(unit), cfg.eval.limit or cfg.hardware.samples
    settings.check(own)
    return Experiment.of(own)


def _accuracy(cfg: DictConfig, model: str, points: list[tuple[Recipe, Any]], notes: list[str]) -> Iterator[Any]:
    for unit in dict.fromkeys(design.unit for _, design in points):
        recipes, designs = zip(*(point for point in points if point[1].unit == unit), strict=True)
        results = results_of(_on_model(cfg, model, unit), list(recipes), Store(cfg.output))
        for recipe, design, result in zip(recipes, designs, results, strict=True):
            assert result is not None
            where = {"set": recipe.label, "design": name_of(design.formats), "unit": unit.label}
            scores = {"metric": headline(result), **result["scores"][headline(result)]}
            sizes = {"accumulator_bits": unit.accumulator_bits, "n_eval": result["n_eval"], "data": result["data"]}
            yield {"model": result["model"], **where, **sizes, **scores, "kl": result["scores"]["kl"]["value"]}
    notes.append(f"{result['model']}: {tables.provenance({'': result})}")  # type: ignore[index, dict-item]


def _points(cfg: DictConfig) -> Iterator[tuple[Recipe, Any]]:
    """Each set of formats on each accumulator. A unit with one lane is twice as wide, for the same rate."""
    from quantlib.mac.rtl import Design

    for recipe in (settings.recipe_from(cfg, str(name)) for name in several(cfg.hardware.sets)):
        design = Design((*recipe.candidates, *recipe.weight_candidates), _ALIGNED)
        for bits in several(cfg.hardware.accumulator_bits):
            width = 2 * _ALIGNED.width // len(design.lanes)
            yield recipe, replace(design, unit=replace(_ALIGNED, width=width, accumulator_bits=bits))


def _for_readings() -> Iterator[Any]:
    from quantlib.mac.rtl import Design

    for reading in READINGS:
        for summation in reading.summations:
            unit = Unit(summation=summation)  # type: ignore[arg-type]
            yield Design(reading.formats, replace(unit, fp11_lanes=reading.fp11_lanes))  # type: ignore[arg-type]
            yield Design(reading.baseline, unit)  # type: ignore[arg-type]


def run(cfg: DictConfig) -> None:
    from quantlib.mac import rtl

    from ..engine.hardware import busiest_layer, measure

    settings.check(cfg)
    if cfg.backend or cfg.formats or cfg.model.label != settings.DEFAULT_MODEL:
        raise ValueError("make hardware takes its models and formats from hardware.models and hardware.sets.")
    library, points = rtl.Library.read(cfg.liberty), [*_points(cfg)]
    for_readings = [*_for_readings()] if cfg.hardware.readings else []
    models, layer, notes, accuracy = [], None, [], list[dict[str, Any]]()
    for model in map(str, several(cfg.hardware.models)):
        try:
            experiment = _on_model(cfg, model)
        except Unavailable as error:
            notes.append(f"Not run: {model}. {error.remedy}")
            continue
        models.append(model)
        if layer is None:
            name, layer = busiest_layer(build_task(experiment))
            notes.append(f"Energy is on {len(layer[0])} sums of {experiment.cfg.model.label}'s layer {name}.")
    for model in models if points else ():
        accuracy += _accuracy(cfg, model, points, notes)
    every = [rtl.Design(("int8",), _ALIGNED), *for_readings, *(design for _, design in points)]  # type: ignore[arg-type]
    designs = {(name_of(own.formats), own.unit.label): own for own in every}
    table = pd.DataFrame(measure([*designs.values()], library, layer, Path(cfg.output).expanduser() / "netlists"))
    kinds = pd.DataFrame(
        [(name_of(own.formats), own.unit.label, own.unit.summation, own.unit.fp11_lanes) for own in for_readings],
        columns=["design", "unit", "summation", "fp11_lanes"],
    )
    table = table.merge(kinds.drop_duplicates(), "left").astype({"energy": float})
    notes += [tables.SAMPLE_NOTE] * any(own["data"] == "sample" for own in accuracy)
    print(hardware.write(Store(cfg.output).folder, table, pd.DataFrame(accuracy), notes, command_for("hardware")))


if __name__ == "__main__":
    prepare_process()
    launch(run)
