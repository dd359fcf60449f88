"""Proves that trailing positions cannot affect a step, and runs the step without them."""
