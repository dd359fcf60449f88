"""Turns the recording of a one-device step into the graph that each replica runs.

One pass copies the recording, gives each tensor a placement (replicated, split, partial or local),
and adds an exchange wherever a placement must change. Start at `trace`, then read `partitioner`.
`values` defines the placements, and `rules` says how each operation is split.
"""
