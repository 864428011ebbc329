"""Round the layers in order, each fitted to give the float model's output from the quantized model's input."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

from ..calibration import Calibration
from ..calibration.moments import Moments
from ..plan import Plan, Site
from ..plan.matrices import by_group, smoothed, unsmoothed
from ..runtime import apply
from ..selection import gptq, refinements, serving
from ..sequential import Stages, blocks_of
from .menus import Analysis, Menu, Option
from .streams import Streams

_TARGET_BYTES = 1 << 30


class _Regression:
    """Of what a layer's output lacks in the quantized model, on the input that it has there."""

    def __init__(self, site: Site) -> None:
        self._groups = site.groups
        self.moments: Any = None  # from the first rows on
        self._products: Any = 0
        self._sums: Any = 0
        self._energy: Any = 0

    def add(self, rows: Tensor, lacking: Tensor) -> None:
        x, y = by_group(rows.float(), self._groups), lacking.unflatten(1, (self._groups, -1)).permute(1, 2, 0)
        self.moments = self.moments or Moments(x)
        self.moments.add(x, x)
        self._products, self._sums = self._products + y @ x, self._sums + y.sum(2, keepdim=True)
        self._energy = self._energy + y.square().sum(2, keepdim=True)

    def correction(self, feedback: gptq.Feedback, smoothing: Tensor | None, centred: bool) -> Tensor:
        """For the smoothed weight. It shrinks by the share of its fit that noise alone would give."""
        count, means = self.moments.count, self.means() * centred
        products = unsmoothed(self._products / count - means * self.moments.means()[:, None], smoothing)
        weights = feedback.solve(products)
        explained = (weights * products).sum((1, 2), keepdim=True)
        by_chance = (self._energy / count - means.square()).sum(1, keepdim=True) * products.shape[2] / count
        return weights * (1 - by_chance / explained).nan_to_num(0, 0, 0).clamp(0, 1)

    def means(self) -> Tensor:
        return self._sums / self.moments.count


def _fitted_site(menu: Menu, option: Option, regression: _Regression) -> Site:
    site, recipe, moments = menu.site, menu.recipe, regression.moments
    exact = serving.joined(menu.layers).matrix()
    if moments is None:  # an expert that the quantized model never picks
        return replace(site, weight=option.how)
    matrix, feedback = smoothed(exact, site.smoothing), None
    if recipe.compensation:
        feedback = gptq.feedback_from_moments(moments, site.smoothing, recipe.bias_correction)
        matrix = matrix + regression.correction(feedback, site.smoothing, recipe.bias_correction) * (exact != 0)
    how = refinements.searched_scales(matrix, option.how, refinements.input_energy(site, None, moments))
    site = replace(site, weight=how, codes=feedback and gptq.compensated(feedback, matrix, how).codes.cpu())
    if not recipe.bias_correction:
        return site
    shift = regression.means() + (exact - site.effective_matrix(exact)) @ moments.means()[:, :, None]
    return replace(site, bias_shift=shift.flatten().cpu())


def _rounds(menus: list[Menu]) -> list[list[Menu]]:
    """Layers that read one tensor, and so share their moments, do not affect each other."""
    return [[*own] for _, own in groupby(menus, lambda menu: menu.layers[0].moments or menu)]


def _runs(rounds: list[list[Menu]], streams: Streams) -> Iterator[list[list[Menu]]]:
    """As many at a time as have their float outputs fit in memory."""
    run, size = list[list[Menu]](), 0
    for menus in rounds:
        run, size = [*run, menus], size + sum(4 * streams.rows_of(menu.site) * menu.site.outputs for menu in menus)
        if size > _TARGET_BYTES or menus is rounds[-1]:
            yield run
            run, size = [], 0


def _fit(streams: Streams, menus: list[Menu], chosen: dict[Menu, Option], progress: Any) -> Iterator[Site]:
    for run in _runs(_rounds(menus), streams):
        targets = streams.float_outputs([seen.site.layer for menus in run for menu in menus for seen in menu.layers])
        for together in run:
            regressions = {menu: _Regression(menu.site) for menu in together}
            streams.compare(
                {tuple(seen.site.layer for seen in m.layers): own.add for m, own in regressions.items()}, targets
            )
            for menu, regression in regressions.items():
                for site in serving.parted(_fitted_site(menu, chosen[menu], regression), menu.layers):
                    streams.settle(site)
                    yield site
                progress.update()


def _stages_of(model: nn.Module, calibration: Calibration, batch: Any) -> Stages | None:
    """With them, a layer's turn runs its own block instead of all before it."""
    if not blocks_of(model) or calibration.folds:
        return None
    assert calibration.watcher is not None
    run = calibration.watcher.feed.run
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:  # its blocks may not stand alone
        output = run((stages := Stages(model)).run_blocks(None, [batch], run, Path(folder), ""), batch)
        if not any(x.isnan().any() for x in tree_leaves(output) if isinstance(x, Tensor)):
            return stages
    return None


def fitted_plan(calibration: Calibration, analysis: Analysis, options: list[Option], batches: Sequence[Any]) -> Plan:
    model, plan, chosen = calibration.model, analysis.plan, dict(zip(analysis.menus, options, strict=True))
    assert model is not None and calibration.watcher is not None
    if not chosen:
        return plan
    stages, sites = _stages_of(model, calibration, batches[0]), {site.layer: site for site in plan.sites}
    waiting = {seen.site.layer for menu in chosen for seen in menu.layers}
    progress = tqdm(desc="fitting the layers", total=len(chosen), leave=False, disable=None)
    with tempfile.TemporaryDirectory() as folder, progress:
        for index in range(len(stages)) if stages else [0]:
            if stages:
                part, present = stages.float_stage(index, Path(folder)), stages.sites_in(index, [*sites.values()])
            else:
                part, present = apply(model, replace(plan, sites=(), channels_last=False)), (*sites.values(),)
            streams = Streams(part, present, waiting, calibration, batches, Path(folder))
            due = waiting & {site.layer for site in present}
            own = [menu for menu in chosen if menu.site.layer in due]
            sites |= {site.layer: site for site in _fit(streams, own, chosen, progress)}
            waiting -= due
            if stages and waiting:
                streams.hand_on()
    return replace(plan, sites=tuple(sites.values()))
