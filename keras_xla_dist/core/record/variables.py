"""The variables that a recording cannot take as they are: new ones, and sharded ones."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.record.recorder import Recorder, eagerly
from keras_xla_dist.core.variables.sharded import ShardedVariable


def create_outside_trace(recorder: Recorder, create: Callable[..., Any], **arguments: Any) -> Any:
    """A variable creator that makes a step's new variables at once, as eager code would."""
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


@contextlib.contextmanager
def sharded_as_whole() -> Iterator[None]:
    """Records uses of a sharded variable as if its first block were all of it."""

    def read(original: Any, variable: ShardedVariable) -> tf.Tensor:
        if tf.executing_eagerly():
            return original(variable)
        value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
        value.set_shape(variable.shape)
        return value

    def write(original: Any, variable: ShardedVariable, op_type: str, value: Any) -> Any:
        if tf.executing_eagerly():
            return original(variable, op_type, value)
        value = tf.convert_to_tensor(value, variable.dtype)
        getattr(tf.raw_ops, op_type)(resource=variable.handle, value=value)
        return variable

    with hooked(ShardedVariable, "read_value", read), hooked(ShardedVariable, "write", write):
        yield
