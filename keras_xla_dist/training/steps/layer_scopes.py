"""The Keras layers that work on each replica's own rows by design."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.hooks import hooked
from keras_xla_dist.core.tracing.scopes import PerReplica
from keras_xla_dist.core.tracing.session import Session


@contextlib.contextmanager
def watching(session: Session) -> Iterator[None]:
    def normalize(
        original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None
    ) -> Any:
        def call(inputs: Any, mask: Any) -> Any:
            return original(layer, inputs, training, mask)

        if not training or not layer.trainable or layer.synchronized:
            return call(inputs, mask)
        if session.options.batch_norm == "replica":
            return _per_replica(session, layer, call, inputs, mask)
        layer.synchronized = True  # For steps in which nothing else makes reductions global.
        try:
            return call(inputs, mask)
        finally:
            layer.synchronized = False

    def recur(
        original: Any,
        layer: Any,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        **kwargs: Any,
    ) -> Any:
        def call(*arguments: Any) -> Any:
            return original(layer, *arguments, **kwargs)

        if not layer.stateful or (
            has_global_state(layer, session.setting.typical_rows) and session.setting.may_fix_rows
        ):
            return call(sequences, initial_state, mask)
        session.private_variables.update(
            id(state.value.handle) for state in tf.nest.flatten(layer.states)
        )
        return _per_replica(session, layer, call, sequences, initial_state, mask)

    with (
        hooked(keras.layers.BatchNormalization, "call", normalize),
        hooked(keras.layers.RNN, "call", recur),
    ):
        yield


def has_global_state(layer: keras.Layer, rows: int) -> bool:
    """Whether `layer` is a stateful RNN with one state for each row of the global batch."""
    return (
        isinstance(layer, keras.layers.RNN)
        and layer.stateful
        and (not layer.built or tf.nest.flatten(layer.states)[0].shape[0] == rows)
    )


def _per_replica(session: Session, layer: Any, call: Callable[..., Any], *arguments: Any) -> Any:
    if not session.setting.is_like_one_device:
        return call(*arguments)
    scope = PerReplica(session)
    arguments = tf.nest.map_structure(
        lambda leaf: None if leaf is None else scope.enter(tf.convert_to_tensor(leaf)), arguments
    )
    states = tf.nest.flatten(layer.states) if isinstance(layer, keras.layers.RNN) else []
    variables = list({id(one): one for one in layer.variables + states}.values())
    trained = [one for one in variables if one.trainable]
    kept = [one for one in variables if not one.trainable and "float" in one.dtype]
    values = [[tf.cast(one, one.dtype) for one in group] for group in (trained, kept)]
    entered = scope.weights(values[0]) + scope.state(values[1])
    with keras.StatelessScope(list(zip(trained + kept, entered, strict=True))) as stateless:
        before = list(map(stateless.get_current_value, variables))
        results = call(*arguments)
    for variable, old in zip(variables, before, strict=True):
        if (new := stateless.get_current_value(variable)) is not old:
            variable.assign(new)
    return tf.nest.map_structure(scope.leave, results)
