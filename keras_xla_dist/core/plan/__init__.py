"""This package decides which operations XLA compiles together, and runs nothing itself.

Start at `plan.py`, which turns a `Flow` into a `Plan`.
"""
