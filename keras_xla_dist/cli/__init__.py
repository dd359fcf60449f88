"""The commands of `python -m keras_xla_dist`."""
