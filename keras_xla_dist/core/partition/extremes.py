"""Keeps the gradient of a maximum or a minimum correct when a step is cut into regions.

TensorFlow's gradient compares the values with the forward result. XLA may compute the values twice,
with other rounding, and in a later region none of them would then match.
"""

from collections.abc import Callable

import tensorflow as tf

from keras_xla_dist.core.partition import emitting, filler, moves
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import LOCAL, REPLICATED, Partial, Value

_REDUCE = {"Max": tf.reduce_max, "Min": tf.reduce_min}


def compare(
    builder: Builder, op: tf.Operation, find: Callable[[tf.Tensor], Value]
) -> list[Value] | None:
    """Partitions the `Equal` in the gradient of `Max` or `Min`, so that it finds the extreme anew.

    Returns None for an `Equal` that needs no such care.
    """
    forward = op.inputs[0].op
    forward = forward.inputs[0].op if forward.type == "Reshape" else forward
    if forward.type not in _REDUCE or forward.inputs[0] is not op.inputs[1]:
        return None
    # The gradient goes on to count the matches, along the very same axes.
    casts = [user for user in op.outputs[0].consumers() if user.type == "Cast"]
    sums = [user for cast in casts for user in cast.outputs[0].consumers() if user.type == "Sum"]
    is_gradient = any(total.inputs[1] is forward.inputs[1] for total in sums)
    if not is_gradient or not op.inputs[1].dtype.is_floating or not builder.config.for_xla:
        return None
    data, axes, extreme = map(find, (*forward.inputs, forward.outputs[0]))
    placement = data.placement
    if builder.at.is_verbatim and data.split:
        placement = LOCAL
    elif isinstance(placement, Partial) or (data.split and extreme.placement is REPLICATED):
        return None
    is_term = isinstance(extreme.placement, Partial)
    best = moves.whole(builder, extreme) if is_term else extreme.tensor
    own = data.tensor
    if data.split and isinstance(extreme.placement, Partial):
        own = filler.masked(builder, data, extreme.placement.reduction)
    late, best = tf.identity_n([own, best])
    own_best = _REDUCE[forward.type](late, moves.whole(builder, axes), keepdims=True)
    is_best = tf.equal(late, own_best)
    if is_term:
        is_best &= tf.reshape(tf.equal(extreme.tensor, best), tf.shape(own_best))
    known = None if placement is LOCAL else data.shape
    return [emitting.describe(is_best, op.outputs[0], placement, data.source, known)]
