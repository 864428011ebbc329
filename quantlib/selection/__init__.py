"""From a calibration and a recipe to a plan: list each site's options, pick one, and refine it."""

from .checks import check_recipe
from .selecting import select

__all__ = ["check_recipe", "select"]
