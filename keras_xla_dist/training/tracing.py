"""Traces a step that uses Keras layers and optimizers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.hooks import hooked
from keras_xla_dist.core.tracing import exchange
from keras_xla_dist.core.tracing.session import Session, eagerly
from keras_xla_dist.training import cudnn
from keras_xla_dist.training.keras_private import keras_private
from keras_xla_dist.training.optimizers import OptimizerWatch


@contextlib.contextmanager
def keras_hooks(session: Session, measures_norms: bool = False) -> Iterator[OptimizerWatch]:
    def draw_seed(original: Any) -> Any:
        return _StepSeeds(session)

    def moments(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if layer.synchronized else session.paused():
            return original(layer, *args, **kwargs)

    def call(original: Any, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, keras.Layer):
            scope = tf.compat.v1.get_default_graph().get_name_scope()
            session.layer_scopes.setdefault(scope, operation.name)
        result = original(operation, *args, **kwargs)
        if isinstance(operation, keras.layers.RNN) and operation.stateful:
            for state in tf.nest.flatten(operation.states):
                session.private_variables.add(id(state.value.handle))
        return result

    def build(original: Any, *args: Any, **kwargs: Any) -> Any:
        # Variables that are made eagerly do not cost a second trace.
        with eagerly(session.replicas):
            return original(*args, **kwargs)

    watch = OptimizerWatch(session, measures_norms)
    with (
        watch.watching(),
        cudnn.only_on_gpus(session.replicas),
        hooked(keras_private.seed_generator, "global_seed_generator", draw_seed),
        hooked(keras.layers.BatchNormalization, "_moments", moments),
        hooked(keras.Operation, "__call__", call),
        hooked(keras_private.CompileLoss, "build", build),
        hooked(keras_private.CompileMetrics, "build", build),
    ):
        yield watch


@contextlib.contextmanager
def gathering_inputs(session: Session, metrics: list[keras.Metric]) -> Iterator[None]:
    """Updates `metrics` from the whole batch, for those whose reductions cannot be followed."""

    def whole(value: Any) -> Any:
        if not tf.is_symbolic_tensor(value) or not session.lineage.has_rows(value):
            return value
        gathered = exchange.all_gather(session, value, "inputs of metrics")
        if (mask := getattr(value, "_keras_mask", None)) is not None:
            gathered._keras_mask = whole(mask)
        return gathered

    def update(original: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = keras.tree.map_structure(whole, (args, kwargs))
        return original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for metric in metrics:
            stack.enter_context(hooked(metric, "update_state", update))
        yield


class _StepSeeds:
    """Stands in for Keras's global generator, which belongs to no strategy."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def next(self, ordered: bool = True) -> tf.Tensor:
        return self._session.setting.draw_seed()
