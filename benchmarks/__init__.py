"""Measures speed and memory beside the peers. `python -m benchmarks --help` lists the suites."""
