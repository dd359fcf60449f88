"""Handles replicas whose batches differ in length. Each uses its own length, without padding.

A row has its replica's length, so a mean over rows and positions divides by the true number of
elements. A tensor with a length and no rows, like a position embedding, is a replica's own.
"""

from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import bodies, marks, op_facts
from keras_xla_dist.core.graph.walks import in_order_of_need
from keras_xla_dist.core.partition import emitting, moves
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import SUM, NeedsEqualLengths, Value, highest_source
from keras_xla_dist.core.private.tf_private import tf_private

PAD_ALIKE = (
    "Pad all replicas' batches to one length, or batch before distributing: pass `fit` the "
    "dataset itself."
)


def on_own_terms(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value] | None:
    """Passes on the terms of a gradient that cannot be added up until it has a weight's shape.

    That is right for any operation of a backward pass, which is linear in the gradient.
    """
    if (
        not builder.lengths_differ
        or not builder.at.is_backward
        or any(value.split for value in inputs)
    ):
        return None
    are_terms = [
        value.placement == SUM and (value.shape is None or builder.has_own_length(*value.shape))
        for value in inputs
    ]
    if not any(are_terms) or not all(output.dtype.is_floating for output in op.outputs):
        return None
    tensors = [
        moves.move(builder, value, SUM)
        if is_term or op.type == "AddN"
        else moves.whole(builder, value)
        for value, is_term in zip(inputs, are_terms, strict=True)
    ]
    return emitting.emit(op, tensors, SUM, highest_source(inputs))


def check(builder: Builder, batch: Sequence[tf.Tensor]) -> None:
    """Raises if a weight, a log or shared control flow depends on a replica's own length."""
    if not builder.lengths_differ:
        return
    paths = [
        (tensor, marks.origin_of(op))
        for op in builder.graph.get_operations()
        if op.type in op_facts.CONTROL_FLOW
        and (bodies.has_exchange(op) or tf_private.resource_accesses(op)[1])
        for tensor in (op.inputs if op.type in op_facts.LOOPS else op.inputs[:1])
        if tensor.shape.rank == 0 and (tensor.dtype.is_integer or tensor.dtype.is_bool)
    ]
    own, cleared = set(map(id, batch)), set[int]()

    def sources(tensor: tf.Tensor) -> list[tf.Tensor]:
        return [] if id(tensor) in cleared else _sources(builder, tensor)

    for tensor, op in (*builder.must_agree, *paths):
        cleared.update(map(id, found := in_order_of_need([tensor], sources)))
        if own.intersection(map(id, found)):
            raise NeedsEqualLengths(op)


def _sources(builder: Builder, tensor: tf.Tensor) -> list[tf.Tensor]:
    op = tensor.op
    if op.type == "Placeholder" and op.graph is not builder.graph:
        return [outer for outer, inner in op.graph.captures if inner is tensor]
    is_exchanged = isinstance(marks.mark_of(op), marks.Exchange)
    return [] if is_exchanged or tensor.dtype == tf.resource else list(op.inputs)
