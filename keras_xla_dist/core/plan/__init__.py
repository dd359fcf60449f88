"""Decides which operations are compiled together. Runs nothing."""
