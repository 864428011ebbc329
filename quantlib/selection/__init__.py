"""From a calibration to a plan: each site's options, the choice among them, and refinements of that choice."""

from .checks import check_recipe

__all__ = ["check_recipe"]
