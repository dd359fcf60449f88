"""Handles the Keras layers that may work on each replica's own rows: batch norm and RNNs.

A step is recorded as if for one device. These hooks mark the calls of batch normalisation and of
stateful RNNs in that recording, so that the partitioner can run them separately on each replica.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.config import WrittenFor
from keras_xla_dist.core.partition import norms, per_replica
from keras_xla_dist.core.partition.values import Holding
from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.record.recorder import Recorder
from keras_xla_dist.core.record.scopes import PerReplica
from keras_xla_dist.integration.keras_private import keras_private


@contextlib.contextmanager
def watching(recorder: Recorder) -> Iterator[None]:
    """Hooks the `call` of `BatchNormalization` and `RNN` for one recording."""
    config = recorder.config

    def normalize(
        original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None
    ) -> Any:
        def call(inputs: Any, mask: Any) -> Any:
            return original(layer, inputs, training, mask)

        if not training or not layer.trainable or layer.synchronized:
            return call(inputs, mask)
        if config.is_like_one_device:
            recorder.has_batch_norm = True
            if config.written_for is WrittenFor.ONE_DEVICE:
                return _normalized(recorder, layer, call, inputs, mask)
        # `kxd.function` keeps the meaning of `tf.distribute` unless it is told otherwise.
        may_choose = config.scales_its_loss or config.options.batch_norm == "global"
        if not may_choose or not norms.choose(config).is_global:
            return call(inputs, mask)
        layer.synchronized = True  # Nothing else makes this step's reductions global.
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
            if getattr(layer, "use_cudnn", None) != "auto" or config.replicas.device_type == "GPU":
                return original(layer, *arguments, **kwargs)
            # Keras picks cuDNN if any GPU is visible, even for a step that runs on CPUs.
            with keras_private.can_use_cudnn.hooked(lambda *_, **__: False):
                return original(layer, *arguments, **kwargs)

        is_global = has_global_state(layer, config.typical_rows) and config.may_fix_rows
        if not layer.stateful or is_global:
            return call(sequences, initial_state, mask)
        states = tf.nest.flatten(layer.states)
        recorder.holdings.update((id(state.value.handle), Holding.OWN) for state in states)
        if not config.is_like_one_device:
            return call(sequences, initial_state, mask)
        scope = PerReplica(recorder, per_replica.Scope())
        return _with_own_state(scope, layer, states, call, sequences, initial_state, mask)

    with (
        hooked(keras.layers.BatchNormalization, "call", normalize),
        hooked(keras.layers.RNN, "call", recur),
    ):
        yield


def has_global_state(layer: keras.Layer, rows: int) -> bool:
    """Returns whether `layer` is a stateful RNN with a state for each row of the global batch."""
    return (
        isinstance(layer, keras.layers.RNN)
        and layer.stateful
        and (not layer.built or tf.nest.flatten(layer.states)[0].shape[0] == rows)
    )


def _normalized(
    recorder: Recorder, layer: Any, call: Callable[..., Any], inputs: Any, mask: Any
) -> tf.Tensor:
    """Leaves it to the partitioner whether `call` sees each replica's rows or all of them."""
    rules = norms.Norm(corrects_itself=getattr(layer, "renorm", False))
    scope = PerReplica(recorder, rules)
    if rules.corrects_itself:
        return _with_own_state(scope, layer, [], call, inputs, mask)
    inputs, mask = _entered(scope, (inputs, mask))
    moving = [layer.moving_mean, layer.moving_variance]
    # Starting from zero, the moving statistics end up holding only what the layer would add.
    zeros = [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in moving]
    with keras.StatelessScope([*_shared_weights(scope, layer), *zeros]) as stateless:
        outputs = call(inputs, mask)
    count = tf.size(inputs, tf.int64) if mask is None else tf.math.count_nonzero(mask)
    own = [*map(stateless.get_current_value, moving), count, 1.0 - layer.momentum]
    for variable, addend in zip(moving, recorder.note(own, rules.pool), strict=False):
        variable.assign(variable * layer.momentum + addend)
    return scope.leave(outputs)


def _with_own_state(
    scope: PerReplica, layer: Any, states: list[Any], call: Callable[..., Any], *arguments: Any
) -> Any:
    arguments = _entered(scope, arguments)
    variables = list({id(one): one for one in layer.variables + states}.values())
    kept = [one for one in variables if not one.trainable and "float" in one.dtype]
    copies = zip(kept, scope.state([tf.cast(one, one.dtype) for one in kept]), strict=True)
    with keras.StatelessScope([*_shared_weights(scope, layer), *copies]) as stateless:
        before = list(map(stateless.get_current_value, variables))
        results = call(*arguments)
    for variable, old in zip(variables, before, strict=True):
        if (new := stateless.get_current_value(variable)) is not old:
            variable.assign(new)
    return tf.nest.map_structure(scope.leave, results)


def _entered(scope: PerReplica, arguments: Any) -> Any:
    return tf.nest.map_structure(
        lambda leaf: None if leaf is None else scope.enter(tf.convert_to_tensor(leaf)), arguments
    )


def _shared_weights(scope: PerReplica, layer: Any) -> Iterable[tuple[keras.Variable, tf.Tensor]]:
    trained = [variable for variable in layer.variables if variable.trainable]
    return zip(trained, scope.weights([tf.cast(one, one.dtype) for one in trained]), strict=True)
