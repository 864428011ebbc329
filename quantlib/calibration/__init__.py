"""One float pass over some data, which finds a model's sites and records what reaches them."""

from .calibrating import Calibration, calibrate
from .statistics import SiteStatistics

__all__ = ["Calibration", "SiteStatistics", "calibrate"]
