"""The ways in which this package reaches into a library: private names, and temporary hooks."""
