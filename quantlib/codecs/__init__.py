"""Rounding to a format, and its codes: one rule, run by each device's kernels."""

from .casts import codes_of, decode, encode, fake_quantize, generator_for, simulate, values_of

__all__ = ["codes_of", "decode", "encode", "fake_quantize", "generator_for", "simulate", "values_of"]
