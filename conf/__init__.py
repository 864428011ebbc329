"""Hydra configuration. Installed as `quantlib_conf`."""
