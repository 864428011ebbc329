"""What a plan does to each layer, measured on the calibration's sampled rows."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .calibration import Calibration
from .operations import by_group
from .plan import Plan
from .rounding import effective_matrix, round_input

if TYPE_CHECKING:
    import pandas as pd


@torch.no_grad()
def layer_errors(calibration: Calibration, plan: Plan) -> "pd.DataFrame":
    """Each layer's squared output `error` over its output's mean square, and the `input_error` with float weights."""
    import pandas as pd

    if plan.fingerprint != calibration.fingerprint:
        raise ValueError("The plan and the calibration are for different models.")
    errors = {}
    for site in plan.sites:
        if (seen := calibration.sites.get(site.layer)) and seen.rows:
            x, matrix, shares = seen.rows.values.float(), seen.matrix(), seen.rows.shares
            smoothing = None if site.smoothing is None else site.smoothing.to(x.device)
            x, rounded = (
                by_group(side, site.groups) for side in (x, round_input(x, site.input, -1, smoothing, site.seed))
            )
            from_input = (rounded - x) @ matrix.mT
            from_both = torch.baddbmm(from_input, rounded, (effective_matrix(site, matrix) - matrix).mT)
            if site.bias_shift is not None:
                from_both += site.bias_shift.to(x.device).view(site.groups, 1, -1)
            signal = _energy(x @ matrix.mT, shares) or 1.0
            errors[site.layer] = [_energy(noise, shares) / signal for noise in (from_both, from_input)]
    return pd.DataFrame.from_dict(errors, "index", columns=["error", "input_error"]).rename_axis("layer")


def _energy(outputs: Tensor, shares: Tensor) -> float:
    return float(torch.linalg.vector_norm(outputs, dim=-1).double().square().sum(0) @ shares.double())
