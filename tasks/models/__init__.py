"""Find a model's weights, build it, and line its outputs up with the data's classes."""
