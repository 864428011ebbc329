"""The paired bootstrap's interval, for stored results and for the tables made from them."""

import numpy as np


def difference(own: np.ndarray, other: np.ndarray) -> dict[str, float]:
    """With its 95% interval. Each array has a score on the plain set, then on each resample."""
    low, high = np.percentile((own - other)[1:], [2.5, 97.5])
    return {"value": own[0], "delta": own[0] - other[0], "delta_low": low, "delta_high": high}
