"""What a plan does to each layer, measured on the calibration's sampled rows."""

from typing import TYPE_CHECKING

import torch

from ..calibration import Calibration
from ..interception.precision import without_tf32
from ..plan import Plan
from ..plan.matrices import multiply_rows
from ..selection.output_errors import energy

if TYPE_CHECKING:
    import pandas as pd

_WEIGHTS = 1 << 21  # of a larger layer, some of the output channels stand for all


@torch.no_grad()
@without_tf32()
def layer_errors(calibration: Calibration, plan: Plan) -> "pd.DataFrame":
    """Each layer's squared output `error` over its output's mean square, and the `input_error` with float weights."""
    import pandas as pd

    if plan.fingerprint != calibration.fingerprint:
        raise ValueError("The plan and the calibration are for different models.")
    errors = {}
    for site in plan.sites:
        if (seen := calibration.sites.get(site.layer)) and seen.rows:
            x, matrix, shares = seen.rows.values.float(), seen.matrix(), seen.rows.shares
            rounded = site.round_input(x, seed=site.seed)
            some = slice(None, None, max(matrix.numel() // _WEIGHTS, 1) if len(matrix) == 1 else 1)
            change, matrix = (own[:, some].contiguous() for own in (site.effective_matrix(matrix) - matrix, matrix))
            from_both = multiply_rows(rounded, change)
            from_input = multiply_rows(rounded - x, matrix)
            from_both += from_input if site.bias_shift is None else from_input + site.bias_shift[some].to(x.device)
            signal = float(energy(multiply_rows(x, matrix), shares)) or 1.0
            errors[site.layer] = [float(energy(noise, shares)) / signal for noise in (from_both, from_input)]
    return pd.DataFrame.from_dict(errors, "index", columns=["error", "input_error"]).rename_axis("layer")
