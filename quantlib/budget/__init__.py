"""Plans below 8 bits: each layer's width by its end-to-end damage, and its weight fitted to the layers before it."""

from .planning import Judge, plan_within

__all__ = ["Judge", "plan_within"]
