"""Turns the data that the user passed into each replica's rows for each step.

A *pass* is one iteration over the data, which need not be one epoch. A `Source` starts the passes,
a `Feed` reads one in step with the other workers, and a `Batch` says which rows each replica takes.
The *chief* is the worker of rank 0.
"""
