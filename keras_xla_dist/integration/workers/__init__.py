"""Keeps the worker processes of a job on the same model, data and weights."""
