"""Adds an operation to a replica's graph, and describes its results as `Value`s.

The operation runs as a rule has placed it, or whole on every replica, or on a replica's own values.
"""

from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import copying
from keras_xla_dist.core.partition import folding, moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    SUM,
    Placement,
    Source,
    Split,
    Value,
    highest_source,
    local,
    value_of,
)

Known = Sequence[Size | None] | None


def emit(
    op: tf.Operation,
    tensors: Sequence[tf.Tensor],
    placement: Placement,
    source: Source,
    shapes: Sequence[Known] | None = None,
) -> list[Value]:
    """Repeats `op` on this replica's tensors, and describes its results."""
    results = copying.copy_op(op, tensors).outputs
    triples = zip(results, op.outputs, shapes or [None] * len(results), strict=True)
    return [describe(new, old, placement, source, known) for new, old, known in triples]


def describe(
    tensor: tf.Tensor,
    recorded: tf.Tensor,
    placement: Placement,
    source: Source,
    known: Known = None,
) -> Value:
    """Describes an emitted tensor, and gives it the static shape that the recorded one had."""
    shape = recorded.shape
    if known is not None and shape.rank != len(known):
        shape = shape.with_rank(len(known))
    if shape.rank:
        own = shape.as_list()
        if known is not None:
            own = [
                k if n is None and isinstance(k, int) else n
                for n, k in zip(own, known, strict=True)
            ]
        if isinstance(placement, Split):
            own[placement.axis] = None
            tensor = with_unknown_size(tensor, placement.axis)
        shape = own
    tensor.set_shape(shape)
    return (
        local(tensor, source) if placement is LOCAL else value_of(tensor, placement, source, known)
    )


def refined(value: Value, recorded: tf.Tensor) -> Value:
    """Returns `value` with what the step has declared of its shape, as by `set_shape`."""
    if value.dtype in (tf.variant, tf.resource) or value.is_blank or recorded.shape.rank is None:
        return value
    if value.shape is None:
        if value.placement is LOCAL and value.tensor.shape.is_subtype_of(recorded.shape):
            return value
    elif all(
        size is None or isinstance(known, int) or (value.split and axis == value.split.axis)
        for axis, (size, known) in enumerate(zip(recorded.shape, value.shape, strict=True))
    ):
        return value
    # On a copy: what a branch declares may be untrue outside it.
    return describe(tf.identity(value.tensor), recorded, value.placement, value.source, value.shape)


def with_unknown_size(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """Returns `tensor` with the static size of `axis` hidden."""
    if tensor.shape.rank is None or tensor.shape[axis] is None:
        return tensor
    shape = [None if index == axis else size for index, size in enumerate(tensor.shape)]
    return tf.compat.v1.placeholder_with_default(tensor, shape)


def run_whole(
    builder: Builder, op: tf.Operation, inputs: list[Value], shapes: Sequence[Known] | None = None
) -> list[Value]:
    """Gathers the inputs and runs all of `op` on every replica, which is right for any operation.

    Under `loss_is_scaled`, an operation on rows runs on each replica's own rows instead.
    """
    if builder.has_local_sizes and any(v.split or counts_rows(builder, v) for v in inputs):
        return run_locally(builder, op, inputs)
    sources = [moves.source_after(value, REPLICATED) for value in inputs]
    tensors = [moves.whole(builder, value) for value in inputs]
    return emit(op, tensors, REPLICATED, max(sources, default=Source.CONSTANTS), shapes)


def run_locally(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Runs `op` on what each replica has, because the step asks for that."""
    # `AddN` collects a gradient, of which a local value is one more term.
    adds_terms = op.type == "AddN" and any(value.placement is LOCAL for value in inputs)
    tensors = [
        value.tensor if adds_terms and value.placement == SUM else moves.move(builder, value, LOCAL)
        for value in inputs
    ]
    own = [v for v in inputs if v.placement is LOCAL or v.split or counts_rows(builder, v)]
    values = emit(op, tensors, LOCAL if own else REPLICATED, highest_source(inputs))
    return [with_rows(builder, value) for value in values]


def with_rows(builder: Builder, value: Value) -> Value:
    """Under `loss_is_scaled`, takes a local value's first axis, if of unknown size, for rows."""
    if not builder.has_local_sizes or builder.at.is_verbatim or value.placement is not LOCAL:
        return value
    shape = value.tensor.shape
    if not shape.rank or shape[0] is not None or value.dtype in (tf.variant, tf.resource):
        return value
    return value_of(value.tensor, Split(0, builder.rows), value.source)


def counts_rows(builder: Builder, value: Value) -> bool:
    """Returns whether `value` holds sizes that the step sees as each replica's own."""
    return (
        builder.has_local_sizes
        and value.entries is not None
        and any(map(builder.is_divided, value.entries.flat))
    )


def one_device_sizes(builder: Builder, value: Value) -> Value:
    """Returns `value`, with the sizes of the global batch if it holds a replica's own."""
    if value.entries is None or not counts_rows(builder, value):
        return value
    tensor = folding.tensor_of(value.entries, value.dtype, sizes.as_tensor)
    return value_of(tensor, REPLICATED, Source.BATCH)
