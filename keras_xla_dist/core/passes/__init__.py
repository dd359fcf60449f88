"""Each pass in this package rewrites the graph of a partitioned step, from one `Flow` to another.

`pipeline.PASSES` gives their order.
"""
