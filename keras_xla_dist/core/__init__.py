"""Traces a step once, cuts it around its communication, and runs it. Knows no Keras."""
