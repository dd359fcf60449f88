"""Keeps cuDNN's RNNs for replicas that can run them."""

import contextlib

from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.integration.keras_private import keras_private


def only_on_gpus(replicas: Replicas) -> contextlib.AbstractContextManager[None]:
    """Keras picks cuDNN if any GPU is visible, even for a step that runs on CPUs."""
    if replicas.device_type == "GPU":
        return contextlib.nullcontext()
    return keras_private.can_use_cudnn.hooked(lambda *_, **__: False)
