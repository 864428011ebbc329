"""Turn settings into stored results: identify an experiment, plan its recipes, and evaluate them."""
