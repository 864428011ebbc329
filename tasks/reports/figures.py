"""The paper's Figures 3 to 5, from the per-layer records of the `figures` table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from quantlib.files import atomic
from quantlib.formats import get_format

from ..store import BINS_PER_OCTAVE, Result

COLOURS = {"int8": "#0072b2", "e2m5": "#000000", "e3m4": "#e69f00", "e4m3": "#009e73", "e5m2": "#cc79a7"}
Results = Mapping[str, Result]


def layers(results: Results, recipe: str) -> pd.DataFrame:
    return pd.DataFrame(next(result for result in results.values() if result["format"] == recipe)["layers"])


def input_errors(results: Results) -> pd.DataFrame:
    """A column per format: each layer's relative output error, with its weight in float."""
    return pd.DataFrame({name: layers(results, name).input_error for name in COLOURS})


def _source(results: Results) -> str:
    result = next(iter(results.values()))
    return f"{result['model']}, calibrated on {result['n_calibration']} samples of {result['data']}"


def _name_the_layers(axes: Any, names: pd.Series) -> None:
    axes.set_xticks(names.index + 1, [name.replace("$", r"\$") for name in names], rotation=90, fontsize=7)


def _formats_by_layer(models: Mapping[str, Results]) -> Figure:
    figure = Figure((10, 0.6 + 2.6 * len(models)), layout="constrained")
    for axes, results in zip(figure.subplots(len(models), squeeze=False)[:, 0], models.values(), strict=True):
        chosen = layers(results, "all_mixed")[["weight_format", "input_format"]].map(list(COLOURS).index)
        edges = np.arange(len(chosen) + 1) + 0.5, np.arange(3)
        axes.pcolormesh(*edges, chosen.T, cmap=ListedColormap(COLOURS.values()), vmin=-0.5, vmax=4.5, edgecolor="white")
        axes.set(title=_source(results), yticks=[0.5, 1.5], yticklabels=["weight", "input"])
        _name_the_layers(axes, layers(results, "all_mixed").layer)
    handles = [Patch(color=colour, label=name.upper()) for name, colour in COLOURS.items()]
    figure.legend(
        handles=handles, loc="outside upper center", ncols=len(COLOURS), title="The formats that All Mixed picks"
    )
    return figure


def _errors_by_layer(results: Results) -> Figure:
    axes = (figure := Figure((10, 5.5), layout="constrained")).subplots()
    for marker, (name, errors) in zip("oxs^v", input_errors(results).items(), strict=True):
        style = {"marker": marker, "markersize": 4, "linewidth": 1, "color": COLOURS[str(name)]}
        axes.semilogy(errors.index + 1, errors, label=str(name).upper(), **style)
    _name_the_layers(axes, layers(results, "int8").layer)
    axes.set(
        title=f"Error with only the input quantized: {_source(results)}",
        ylabel="output MSE / output power",
    )
    figure.legend(loc="outside right upper")
    return figure


def _weights_by_format(results: Results) -> Figure:
    axes = (figure := Figure((8, 4.5), layout="constrained")).subplots()
    edges = 2 ** np.arange(-16, 7, 1 / BINS_PER_OCTAVE)
    for name, group in layers(results, "all_mixed").groupby("weight_format"):
        histograms = np.stack(group.weight_histogram)
        counts = histograms / histograms.sum(1, keepdims=True) * group.weights.to_numpy()[:, None]
        tops = 2 * get_format(str(name)).target * group.weight_scale.to_numpy()[:, None]
        middles = tops * 2 ** -((np.arange(counts.shape[1]) + 0.5) / BINS_PER_OCTAVE)
        label = f"{str(name).upper()}: {len(group)} layers"
        axes.hist(
            middles.ravel(),
            edges,
            weights=counts.ravel(),
            histtype="step",
            linewidth=2,
            color=COLOURS[str(name)],
            label=label,
        )
    axes.set(xscale="log", yscale="log", xlabel="magnitude, after folding BatchNorm", ylabel="weights")
    axes.set_title(f"Weights by All Mixed's format: {_source(results)}", fontsize="medium")
    axes.legend()
    return figure


def draw(folder: Path, models: Mapping[str, Results]) -> list[Path]:
    """Figures 4 and 5 show the last of the models."""
    if not models:
        return []
    last, paths = list(models.values())[-1], [folder / f"figure{number}.png" for number in (3, 4, 5)]
    for path, figure in zip(
        paths, (_formats_by_layer(models), _errors_by_layer(last), _weights_by_format(last)), strict=True
    ):
        with atomic(path) as draft:
            figure.savefig(draft, format="png", dpi=130)
    return paths
