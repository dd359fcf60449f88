"""Passes from one `Flow` to another. `pipeline.PASSES` gives their order."""
