"""Cut a model into stages, without tracing it.

A stage is the whole model with one real block. The blocks before it replay what the last of them gave, and the call
ends behind it. The final stage has no real block, and runs to the end. So masks, positions and every name are the
model's own.
"""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from tqdm import tqdm

from ..calibration.batches import ForwardFunction
from ..files import atomic
from ..interception.copying import independent_copy
from ..interception.dispatch import suspended
from ..interception.modules import fingerprint
from ..interception.precision import without_tf32
from ..plan import Plan, Site
from ..runtime.applying import check_fingerprint, rebuild, sites_of

_DRAWS_PER_BATCH = 1009  # more than any site makes


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def blocks_of(model: nn.Module) -> list[str]:
    """The names of the modules in the model's largest list, if that holds most of the weights in its layers."""
    lists = {name: own for name, own in model.named_modules() if isinstance(own, nn.ModuleList) and len(own) > 1}
    if not lists or any(isinstance(own, nn.modules.batchnorm._BatchNorm) for own in model.modules()):
        return []
    name = max(lists, key=lambda name: _size(lists[name]))
    others = sum(_size(own) for other, own in lists.items() if not f"{other}.".startswith(f"{name}."))
    return [f"{name}.{number}" for number in range(len(lists[name]))] if _size(lists[name]) > 4 * others else []


class _EndOfStage(Exception):
    pass


@dataclass(eq=False)
class _Relay:
    """Carries each batch from one stage to the next, through a folder for each stage's inputs."""

    folder: Path
    stage: int
    batch: int = 0
    output: Any = None  # of the block before, for some batch

    def path(self, stage: int) -> Path:
        return self.folder / f"into-{stage}" / f"{self.batch}.pt"

    @suspended()
    def read(self, device: torch.device) -> Any:
        return torch.load(self.path(self.stage), device, weights_only=True)

    @suspended()
    def hand_on(self, block: nn.Module, args: Any, output: Any) -> None:
        if self.stage and tree_leaves(output)[0].isnan().all():
            raise ValueError(
                f"Block {self.stage} reads more than the block before it, so it cannot run block by block."
            )
        with atomic(self.path(self.stage + 1)) as draft:
            torch.save(tree_map_only(Tensor, Tensor.contiguous, output), draft)
        raise _EndOfStage


class _Absent(nn.Module):
    """Takes a block's place. It keeps the block's other attributes, which the model may read."""

    def __init__(self, block: nn.Module, relay: _Relay, is_last: bool) -> None:
        super().__init__()
        self.__dict__.update(_block=block, _relay=relay, _is_last=is_last)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_block"], name)

    def forward(self, x: Tensor, /, *_: Any, **__: Any) -> Any:
        """Whatever reads an earlier block's output gets NaN, and so cannot be silently wrong."""
        relay = self._relay
        if self._is_last or relay.output is None:
            relay.output = relay.read(x.device)
        (first, *others), structure = tree_flatten(relay.output)
        # Made from x, so that calibration still knows which of its positions are padding.
        return tree_unflatten([x.clone().copy_(first) if self._is_last else x * math.nan, *others], structure)


def at_batch(model: nn.Module, number: int) -> nn.Module:
    """Tell a stage which batch comes. Stochastic rounding then draws the same for it, however the run got there."""
    if relay := model.__dict__.get("quantlib_relay"):
        relay.batch = number
    for site in sites_of(model).values() if "quantlib_plan" in model.__dict__ else ():
        site.draws = number * _DRAWS_PER_BATCH
    return model


def run_stage(stage: nn.Module, forward: ForwardFunction, batch: Any, number: int) -> None:
    with suppress(_EndOfStage):
        forward(at_batch(stage, number), batch)


def forget_inputs(folder: Path, stage: int) -> None:
    shutil.rmtree(folder / f"into-{stage}", ignore_errors=True)


class Stages:
    def __init__(self, model: nn.Module, load: Callable[[str], Tensor] | None = None) -> None:
        """The blocks' parameters may be on the meta device, if `load` gives each by its name."""
        self.model, self.blocks, self._load = model, blocks_of(model), load
        if not self.blocks:
            raise ValueError("This model has no one list of blocks that holds most of its weights, to run one by one.")
        self.fingerprint = fingerprint(model, load)

    def __len__(self) -> int:
        return len(self.blocks) + 1

    def progress(self, doing: str) -> Iterator[int]:
        return iter(tqdm(range(len(self)), doing, leave=False, disable=None, unit="block"))

    @torch.inference_mode(False)
    def float_stage(self, index: int, folder: Path) -> nn.Module:
        """It shares with the model the memory of the parameters outside the blocks."""
        relay, stand_ins = _Relay(folder, index), dict[Any, Any]()
        for number, name in enumerate(self.blocks):
            block = self.model.get_submodule(name)
            if number != index:
                stand_ins[id(block)] = _Absent(block, relay, is_last=number == index - 1)
                continue
            for own, parameter in block.named_parameters(name):
                values = self._load(own) if self._load and parameter.is_meta else parameter.detach().clone()
                stand_ins[id(parameter)] = nn.Parameter(values, requires_grad=False)
        shared = {id(own): nn.Parameter(own.detach(), requires_grad=False) for own in self.model.parameters()}
        stage = independent_copy(self.model, shared | stand_ins).eval()
        if index < len(self.blocks):
            stage.get_submodule(self.blocks[index]).register_forward_hook(relay.hand_on)
        stage.__dict__["quantlib_relay"] = relay
        return stage

    def stage(self, index: int, folder: Path, plan: Plan | None) -> nn.Module:
        """Quantized as `plan` says, or else in float."""
        if plan is None:
            plan = Plan(recipe={"name": "fp32"}, fingerprint=self.fingerprint, sites=())
        check_fingerprint(plan, self.fingerprint)
        return rebuild(self.float_stage(index, folder), replace(plan, sites=self.sites_in(index, plan.sites)))

    def sites_in(self, index: int, sites: Sequence[Site]) -> tuple[Site, ...]:
        """A plan lists its sites as they run. Those before the blocks run in every stage."""
        homes = [self._home_of(site.layer) for site in sites]
        first = next((number for number, home in enumerate(homes) if home < len(self.blocks)), len(homes))
        return *sites[:first], *(site for site, home in zip(sites[first:], homes[first:], strict=True) if home == index)

    def quantized(self, plan: Plan, doing: str) -> Iterator[nn.Module]:
        """Each stage in turn, to read but not to run."""
        # The last has every layer outside the blocks.
        return (self.stage(len(self.blocks) - index, Path(), plan) for index in self.progress(doing))

    def _home_of(self, layer: str) -> int:
        return next((index for index, name in enumerate(self.blocks) if layer.startswith(f"{name}.")), len(self.blocks))

    @torch.no_grad()
    @without_tf32()
    def run_blocks(
        self, plan: Plan | None, batches: Sequence[Any], forward: ForwardFunction, folder: Path, doing: str
    ) -> nn.Module:
        """Take the batches through every block. The result is called like the model, behind `at_batch`.

        With the same folder, a call that was killed goes on from the block and the batch where it stopped.
        """
        reached = max((int(path.name.partition("-")[2]) for path in folder.glob("into-*")), default=1)
        for index in self.progress(doing):
            relay = _Relay(folder, index)
            waiting = [n for n in range(len(batches)) if not replace(relay, batch=n).path(index + 1).exists()]
            if reached - 1 <= index < len(self.blocks) and waiting:
                stage = self.stage(index, folder, plan)
                for number in waiting:
                    run_stage(stage, forward, batches[number], number)
                del stage
                forget_inputs(folder, index)
        return self.stage(len(self.blocks), folder, plan)
