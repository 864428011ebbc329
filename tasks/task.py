"""What a task does: load a model, feed it, keep an outcome per sample, and score them. It knows no number formats."""

import multiprocessing
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from quantlib.evaluation.intervals import Scores
from quantlib.mac import Unit
from quantlib.sequential import Stages

from .data.splits import Sample, Splits
from .models.checkpoints import Checkpoint
from .models.labels import LabelMap

# What is kept of one sample. It is saved as it is made, so it holds only numbers, arrays, None and more such dicts.
Outcome = dict[str, Any]
_MAX_WORKERS = 16
_IMAGE_LIBRARIES = ("torchvision", "timm", "transformers.image_processing_utils")


def column(outcomes: list[Outcome], key: str) -> np.ndarray:
    return np.array([outcome[key] for outcome in outcomes])


class Task(ABC):
    """A subclass's constructor sets `prepare` and calls `use`."""

    # Turns samples into one batch on the CPU. It goes to worker processes, so it must pickle without the model.
    prepare: Callable[[list[Sample]], Any]
    # The default batch sizes on the CPU, where large batches cost page faults, and on other devices.
    batch_sizes = (1, 1)
    decodes_images = True
    # For a model that runs block by block. The blocks of `model` then have no weights.
    stages: Stages | None = None
    held_out: "Task | None" = None  # the same model on the samples that max_drop searches on

    def __init__(self, cfg: DictConfig, checkpoint: Checkpoint, splits: Splits, device: torch.device) -> None:
        self.cfg, self.splits, self.device = cfg, splits, device
        self.dtype: torch.dtype = getattr(torch, cfg.dtype)
        self.backend = Unit(**cfg.unit) if cfg.backend == "mac" else cfg.backend
        self.batch_size: int = cfg.eval.batch_size or self.batch_sizes[device.type != "cpu"]
        # Whatever else decides the scores, such as the input size. It is stored with each result.
        self.protocol: dict[str, Any] = {}
        self.notes = list(splits.notes)
        self.label_map: LabelMap | None = None

    def use(self, model: nn.Module) -> None:
        self.model = model.to(self.device, self.dtype).eval().requires_grad_(False)

    @abstractmethod
    def predict(self, model: nn.Module, batch: Any) -> Any:
        """Run `model`, the float one or a quantized copy, on a batch that it must leave unchanged."""

    @abstractmethod
    def outcomes(self, samples: list[Sample], batch: Any, output: Any, reference: Any) -> list[Outcome]:
        """One small record per sample, from `predict`'s result and the float model's."""

    @abstractmethod
    def score(self, outcomes: list[Outcome], counts: np.ndarray) -> Scores:
        """Each metric for each row of `counts`, which says how often each evaluation sample is drawn.

        Rows must not affect each other, since they come a block at a time.
        Metrics that need labels come first, and are left out where there are none.
        """

    def calibrate_on(self, model: nn.Module, batch: Any) -> Any:
        """Like `predict`, for a caller that needs no result."""
        return self.predict(model, batch)

    def groups(self, samples: list[Sample]) -> list[list[int]]:
        """The positions in `samples` that make up each batch."""
        return [list(group) for group in batched(range(len(samples)), self.batch_size)]

    def batches(self, samples: list[Sample], groups: list[list[int]]) -> Iterator[Any]:
        """A batch on the device for each group of positions in `samples`."""
        if workers := self._workers(len(groups)):
            # Or each worker of each pass would spend seconds importing them.
            libraries = [name for name in _IMAGE_LIBRARIES if name in sys.modules]
            multiprocessing.set_forkserver_preload(["__main__", type(self).__module__, *libraries])
        loader: DataLoader[Any] = DataLoader(
            samples,  # type: ignore[arg-type]
            batch_sampler=groups,
            collate_fn=partial(_or_error, self.prepare),
            num_workers=workers,
        )
        for batch in loader:
            if isinstance(batch, ValueError):
                raise batch
            yield tree_map_only(Tensor, self._place, batch)

    def _workers(self, batches: int) -> int:
        if not self.decodes_images:
            return 0
        if self.cfg.workers is not None:
            return self.cfg.workers
        cores = os.process_cpu_count() or 1
        spare = cores // 4 if self.device.type == "cpu" else cores - 1
        return min(spare, _MAX_WORKERS, batches // 4)

    def _place(self, x: Tensor) -> Tensor:
        return x.to(self.device, self.dtype if x.is_floating_point() else x.dtype)


def _or_error(prepare: Callable[[list[Sample]], Any], samples: list[Sample]) -> Any:
    """Return bad input's error, which a worker would otherwise bury in its traceback."""
    try:
        return prepare(samples)
    except ValueError as error:
        return error
