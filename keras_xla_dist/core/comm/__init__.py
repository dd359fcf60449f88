"""This package carries all tensors and messages between devices and between workers.

Start at `transport.py` for tensors, and at `team.py` for small messages between workers.
"""
