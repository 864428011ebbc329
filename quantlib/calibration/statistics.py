"""What calibration gathers at one site, and what it keeps."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..plan import Site
from ..plan.matrices import to_matrix
from .moments import Moments
from .observers import Distribution, Observer
from .sampling import Patches, Rows, RowSampler


@dataclass(frozen=True, eq=False, kw_only=True)
class SiteStatistics:
    """What calibration knows of a site. With no data, that is its weight alone."""

    site: Site  # with both sides still in float
    weight: Tensor | None = field(default=None, repr=False)  # after any folding
    bias: Tensor | None = field(default=None, repr=False)
    input: Distribution | None = field(default=None, repr=False)
    other: Distribution | None = field(default=None, repr=False)  # a product's second factor
    rows: Rows | None = field(default=None, repr=False)
    moments: Moments | None = field(default=None, repr=False)
    is_constant: bool = True  # the weight is a parameter that the model leaves as it is

    def matrix(self) -> Tensor:
        assert self.weight is not None
        return to_matrix(self.weight, self.site.address.kind, self.site.groups).float().contiguous()


@dataclass(eq=False, kw_only=True)
class SiteObserver:
    """Gathers a site's statistics, call by call."""

    layer: str
    callers: dict[str, None] = field(default_factory=dict)
    macs: int = 0
    reduction: int = 0
    groups: int = 1
    weight: Tensor | None = None
    bias: Tensor | None = None
    obstacle: str | None = None  # why it cannot be quantized
    factors: list[Observer] = field(default_factory=list)
    sampler: RowSampler | None = None
    moments: Moments | None = None

    def add(self, factors: list[Tensor], batch: int, is_one_sample: bool) -> None:
        """Each factor that is an activation, as (positions, channels)."""
        self.factors = self.factors or [Observer() for _ in factors]
        for observer, x in zip(self.factors, factors, strict=True):
            if not math.isfinite(observer.add(x, batch, is_one_sample)):
                cause = "NaN" if x.isnan().any() else "Inf"
                raise ValueError(f"The input of layer {self.layer!r} holds {cause} in calibration batch {batch}.")

    def sample(self, patches: Patches, is_tokens: bool) -> None:
        assert self.sampler is not None
        norms = torch.linalg.vector_norm(patches.pixels.float(), dim=1).nan_to_num() if is_tokens else None
        self.sampler.add(patches, None if norms is None else norms.cpu().double().square())
