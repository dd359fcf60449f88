"""Compiles steps for an NVIDIA H100 on a machine without a GPU, and reads what they would need."""
