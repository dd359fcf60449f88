"""Whole files, and resuming at a step."""
