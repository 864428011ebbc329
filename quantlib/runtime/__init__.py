"""From a float model and a plan to a quantized model, each of whose sites a back end runs."""

from .applying import apply, plan_of

__all__ = ["apply", "plan_of"]
