"""A model's state on its replicas: accumulators, shards and metrics, and their size."""
