"""Implements the `check` and `launch` commands of `python -m keras_xla_dist`."""
