"""Makes the variables that a step asks for while it is recorded."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.record.recorder import Recorder, eagerly


def create_outside_trace(recorder: Recorder, create: Callable[..., Any], **arguments: Any) -> Any:
    """Creates a step's new variable at once, as eager code would. It is a variable creator."""
    value = arguments["initial_value"]
    recorder.is_stale |= not tf.executing_eagerly()
    with eagerly(recorder.replicas):
        if tf.is_symbolic_tensor(value):
            arguments["initial_value"] = _evaluate(value)
        return create(**arguments)


def _evaluate(tensor: tf.Tensor) -> Any:
    value = tf.get_static_value(tensor)
    if value is not None:
        return tf.constant(value, tensor.dtype)

    def lifted() -> tf.Tensor:
        return tf_private.lift_to_graph([tensor], tf.compat.v1.get_default_graph())[tensor]

    return tf.function(lifted, autograph=False)()
