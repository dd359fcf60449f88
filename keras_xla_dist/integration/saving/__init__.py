"""Saves and loads models without leaving partial files, and resumes `fit` at an exact step."""
