"""This package fits a step into a device's memory, without changing any of its exchanges.

`reading` turns a schedule into a list of tasks with sizes. `tiling`, `micro_batches` and
`recomputing` rewrite that list, `footprint` estimates each version's bytes and time, and `planner`
chooses one. `writing` turns the chosen list back into operations.
"""
