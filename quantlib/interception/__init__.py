"""Seeing a model's multiplications, changing its modules, and folding BatchNorm."""
