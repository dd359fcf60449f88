"""Maxima and minima whose gradient survives a cut.

TensorFlow's gradient compares the values with the forward result. XLA may compute the values twice,
with other rounding, and in a later region none of them would then match.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.core.tracing.session import Session

_REDUCE = {"Max": tf.reduce_max, "Min": tf.reduce_min}


def is_extreme(op: tf.Operation) -> bool:
    return op.type in _REDUCE and op.outputs[0].dtype.is_floating


def replacement(session: Session, op: tf.Operation) -> Callable[[], tf.Tensor] | None:
    if not is_extreme(op) or session.is_paused or not tf_private.tape_is_recording():
        return None

    def result() -> tf.Tensor:
        with session.paused():
            return repeat(op)

    return result


def repeat(op: tf.Operation) -> tf.Tensor:
    """Repeats a `Max` or `Min`, with a gradient that finds the extreme afresh."""
    reduce, axes = _REDUCE[op.type], op.inputs[1]

    @tf.custom_gradient
    def extreme(values: tf.Tensor) -> Any:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            # Tied to `upstream`, so that it is planned after any cut.
            late, upstream = tf.identity_n([values, tf.convert_to_tensor(upstream)])
            best = reduce(late, axes, keepdims=True)
            is_best = tf.cast(tf.equal(late, best), late.dtype)
            share = tf.reshape(upstream, tf.shape(best)) / tf.reduce_sum(is_best, axes, True)
            return is_best * share

        return reduce(values, axes, keepdims=op.get_attr("keep_dims")), gradient

    return extreme(op.inputs[0])
