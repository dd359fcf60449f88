"""This package handles variables that are not simply equal on all replicas.

Those are sharded variables, gradient accumulators that each replica adds to by itself, and
variables that a failed step has damaged.
"""
