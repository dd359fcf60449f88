"""Connects the core to Keras: its optimizers, layers, data and training loops."""
