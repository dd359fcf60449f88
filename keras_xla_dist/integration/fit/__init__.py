"""Manages one call of `fit`, `evaluate` or `predict`, from its start to its end."""
