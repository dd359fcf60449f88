"""Keeps cuDNN's RNNs for replicas that can run them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.integration.keras_private import keras_private


@contextlib.contextmanager
def only_on_gpus(replicas: Replicas) -> Iterator[None]:
    """Keras picks cuDNN if any GPU is visible, even for a step that runs on CPUs."""

    def inner_loop(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.use_cudnn != "auto" or replicas.device_type == "GPU":
            return original(layer, *args, **kwargs)
        with hooked(keras_private.rnn, "cudnn_ok", lambda *_, **__: False):
            return original(layer, *args, **kwargs)

    with (
        hooked(keras.layers.LSTM, "inner_loop", inner_loop),
        hooked(keras.layers.GRU, "inner_loop", inner_loop),
    ):
        yield
