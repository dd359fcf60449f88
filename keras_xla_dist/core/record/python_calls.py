"""Gives each replica its own gradient of a `tf.py_function`.

TensorFlow keeps one eager tape for each call in a graph, which replicas that share the graph would
overwrite.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.partition import per_replica
from keras_xla_dist.core.record.recorder import Recorder


def call_with_own_tape(
    recorder: Recorder,
    call: Callable[..., Any],
    function: Callable[..., Any],
    inputs: Any,
    dtypes: Any,
) -> Any:
    """Returns `call(function, inputs, dtypes)`, differentiable on each replica separately."""
    inputs = [tf.convert_to_tensor(value) for value in inputs]
    watched = [index for index, value in enumerate(inputs) if value.dtype.is_floating]
    recorded: dict[int, tuple[tf.GradientTape, list[tf.Tensor], list[tf.Tensor]]] = {}

    def forward(replica_id: tf.Tensor, *values: tf.Tensor) -> Any:
        sources = [values[index] for index in watched]
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(sources)
            results = function(*values)
        flat = [results] if len(tf.nest.flatten(dtypes)) == 1 and tf.is_tensor(results) else results
        recorded[int(replica_id)] = (
            tape,
            sources,
            list(flat) if isinstance(flat, list | tuple) else [],
        )
        return results

    def backward(replica_id: tf.Tensor, *upstream: tf.Tensor) -> list[tf.Tensor]:
        tape, sources, results = recorded[int(replica_id)]
        pairs = [
            p
            for p in zip(results, upstream, strict=False)
            if tf.is_tensor(p[0]) and p[0].dtype.is_floating
        ]
        if not pairs:
            return [tf.zeros_like(source) for source in sources]
        targets, seeds = map(list, zip(*pairs, strict=True))
        return tape.gradient(targets, sources, seeds, tf.UnconnectedGradients.ZERO)

    def replica_id() -> tf.Tensor:
        return recorder.note([0], per_replica.hidden_replica_id)[0]

    @tf.custom_gradient
    def called(*values: tf.Tensor) -> Any:
        def gradient(*upstream: Any) -> list[tf.Tensor | None]:
            seeds = [0.0 if seed is None else tf.convert_to_tensor(seed) for seed in upstream]
            found = call(backward, [replica_id(), *seeds], [values[i].dtype for i in watched])
            by_index = dict(zip(watched, found, strict=True))
            for index, result in by_index.items():
                result.set_shape(values[index].shape)
            return [by_index.get(index) for index in range(len(values))]

        return call(forward, [replica_id(), *values], dtypes), gradient

    return called(*inputs)


def needs_own_tape(recorder: Recorder, inputs: Any, dtypes: Any) -> bool:
    """Returns whether a `tf.py_function` has a gradient that several local replicas would share."""
    outputs = tf.nest.flatten(dtypes)
    return (
        len(recorder.replicas.devices) > 1
        and any(tf.is_tensor(value) and value.dtype.is_floating for value in inputs)
        and not any(isinstance(value, tf.RaggedTensor | tf.SparseTensor) for value in inputs)
        and not any(isinstance(dtype, tf.TypeSpec) for dtype in outputs)
        and any(dtype is not None and tf.as_dtype(dtype).is_floating for dtype in outputs)
    )
