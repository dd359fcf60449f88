"""Installs the hooks on Keras that are needed while a step is recorded.

They note which layer each operation belongs to, supply random seeds, build losses and metrics
eagerly, and keep Keras from scaling a loss that is already global. `optimizers.py` and
`layer_scopes.py` add the hooks for optimizers, batch norm and RNNs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.record.recorder import Recorder, eagerly
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.steps import layer_scopes
from keras_xla_dist.integration.steps.log import Variant
from keras_xla_dist.integration.steps.optimizers import OptimizerWatch


@contextlib.contextmanager
def keras_hooks(recorder: Recorder, variant: Variant) -> Iterator[OptimizerWatch]:
    """Hooks Keras for one recording, and yields the watcher of the step's optimizers."""

    def draw_seed(original: Any) -> Any:
        return _StepSeeds(recorder)

    def call(original: Any, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, keras.Layer):
            scope = tf.compat.v1.get_default_graph().get_name_scope()
            recorder.layer_scopes.setdefault(scope, operation.name)
        return original(operation, *args, **kwargs)

    def build(original: Any, *args: Any, **kwargs: Any) -> Any:
        # Variables that are made eagerly do not cost a second trace.
        with eagerly(recorder.replicas):
            return original(*args, **kwargs)

    def scale(original: Any, loss: Any) -> Any:
        return loss if recorder.loss_is_global else original(loss)

    watch = OptimizerWatch(recorder, variant)
    with (
        watch.watching(),
        layer_scopes.watching(recorder),
        hooked(keras_private.seed_generator, "global_seed_generator", draw_seed),
        keras_private.scale_loss.hooked(scale),
        keras_private.unscale_loss.hooked(scale),
        hooked(keras.Operation, "__call__", call),
        hooked(keras_private.CompileLoss, "build", build),
        hooked(keras_private.CompileMetrics, "build", build),
    ):
        yield watch


class _StepSeeds:
    """Stands in for Keras's global generator, which belongs to no strategy."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def next(self, ordered: bool = True) -> tf.Tensor:
        return self._recorder.config.draw_seed()
