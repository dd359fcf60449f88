"""Manages a model's state on its replicas: accumulators, shards, metrics and their memory."""
