"""Variables that are not simply equal on all replicas."""
