"""Fits a step into the memory that there is, and changes none of its exchanges."""
