"""Converts a value from one placement to another, and adds the exchange that this needs.

A split value becomes replicated by an all-gather, and a partial sum by an all-reduce. Each
conversion is cached on the value, so it is made only once.
"""

import dataclasses

import tensorflow as tf

from keras_xla_dist.core.graph import marks
from keras_xla_dist.core.partition import exchange, shards, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    SUM,
    NeedsEqualLengths,
    NeedsWholeLists,
    NoRule,
    Partial,
    Placement,
    Source,
    Split,
    Value,
)

REDUCTIONS = "batch reductions"
_COMBINE = {"max": tf.reduce_max, "min": tf.reduce_min, "prod": tf.reduce_prod}


def move(builder: Builder, value: Value, placement: Placement) -> tf.Tensor:
    """Returns this replica's part of `value` under `placement`. A local value stays as it is."""
    if placement == value.placement or value.placement is LOCAL:
        return value.tensor
    if placement not in value.forms:
        # In the value's own graph, so that no loop repeats it.
        value.forms[placement] = sizes.within(
            value.graph, lambda: _moved(builder, value, placement)
        )
    return value.forms[placement]


def whole(builder: Builder, value: Value) -> tf.Tensor:
    """Returns all of `value`, gathered or reduced if need be. A local value stays as it is."""
    return move(builder, value, REPLICATED)


def placed(builder: Builder, value: Value, placement: Placement) -> Value:
    """Works like `move`, but returns a `Value`."""
    if placement == value.placement:
        return value
    tensor = move(builder, value, placement)
    return dataclasses.replace(
        value,
        make=lambda: tensor,
        placement=placement,
        source=source_after(value, placement),
        remake=None,
        forms={} if value.placement is LOCAL else value.forms,
    )


def source_after(value: Value, placement: Placement) -> Source:
    """Returns the `Source` that `value` has once it is moved to `placement`."""
    gathers_rows = value.split and not value.is_shard and placement is REPLICATED
    return Source.REPEATED_WORK if gathers_rows else value.source


def own_positions(builder: Builder, split: Split, inner: sizes.Size) -> tf.Tensor:
    """Returns the indices of this replica's block along the axis."""
    if builder.has_own_length(inner, split.outer):
        raise NeedsEqualLengths(builder.at.op)
    blocks, width = split.blocks, sizes.as_tensor(inner)
    if blocks.padding:
        blocks.padding.stays_copy = False
    positions = tf.range(blocks.held() * width) + blocks.start() * width
    if split.outer == 1:
        return positions
    offsets = tf.range(sizes.as_tensor(split.outer)) * sizes.as_tensor(blocks.total * inner)
    return tf.reshape(offsets[:, None] + positions, [-1])


def _moved(builder: Builder, value: Value, placement: Placement) -> tf.Tensor:
    if value.is_blank and value.remake:
        return value.remake(placement) if isinstance(placement, Split) else value.tensor
    if value.dtype == tf.variant:
        if placement is LOCAL and value.placement is REPLICATED:
            return value.tensor
        raise NeedsWholeLists
    has_own_shape = builder.lengths_differ and (
        value.shape is None or builder.has_own_length(*value.shape)
    )
    if placement is REPLICATED:
        if has_own_shape:
            raise NeedsEqualLengths(builder.at.op)
        return _gathered(builder, value) if value.split else _combined(builder, value)
    if placement is LOCAL:
        builder.rows.refuse_padding()
        return value.tensor if value.split and not value.is_shard else whole(builder, value)
    if isinstance(placement, Split):
        return _own_block(builder, value, placement)
    assert placement == SUM
    tensor = whole(builder, value)
    if not has_own_shape:  # A tensor with its own shape is the zeros that start a gradient.
        builder.require_agreement(tensor)
    if builder.config.options.clip == "before_sum" and tensor.dtype.is_floating:
        return exchange.only_if(
            builder.rows.refuse_padding(), tensor / exchange.busy_replicas(builder, tensor.dtype)
        )
    return exchange.only_if(builder.is_first, tensor)


def _combined(builder: Builder, value: Value) -> tf.Tensor:
    assert isinstance(value.placement, Partial)
    reduction, term = value.placement.reduction, value.tensor
    if reduction in _COMBINE:
        return _COMBINE[reduction](exchange.stack_replicas(builder, term, REDUCTIONS), 0)
    if reduction == "sum":
        return exchange.all_sum(builder, [term], REDUCTIONS)[0]
    # As a float, it shares a buffer with the gradients.
    votes = tf.cast(term if reduction == "any" else ~term, tf.float32)
    (count,) = exchange.all_sum(builder, [votes], REDUCTIONS)
    return count > 0 if reduction == "any" else tf.equal(count, 0)


def _gathered(builder: Builder, value: Value) -> tf.Tensor:
    split, tensor, graph = value.split, value.tensor, tf.compat.v1.get_default_graph()
    assert split is not None
    if split.blocks.is_private:
        split.blocks.refuse_padding()
        return tensor
    if shards.is_plain(value, split):
        return shards.gather(builder, tensor, split, value.integer_shape)
    axis, size = split.axis, value.dims[split.axis]

    def reshaped(tensor: tf.Tensor, *middle: tf.Tensor) -> tf.Tensor:
        shape = tf.unstack(tf.shape(tensor), tensor.shape.rank)
        after = shape[len(shape) - (value.rank - axis - 1) :]
        return tf.reshape(tensor, [*shape[:axis], *middle, *after])

    cause = marks.Cause(builder.at.op, value.typical_bytes) if builder.at.op else None
    with marks.exchanges_with(cause=cause), graph.name_scope("gather"):
        if split.outer == 1:
            result = exchange.all_gather(
                builder, tensor, "rows", axis, split.blocks.refuse_padding()
            )
        else:
            inner = split.inner(size)
            assert inner is not None
            own = split.blocks.held() * sizes.as_tensor(inner)
            tensor = reshaped(tensor, sizes.as_tensor(split.outer), own)
            result = exchange.all_gather(
                builder, tensor, "rows", axis + 1, split.blocks.refuse_padding()
            )
            result = reshaped(result, sizes.as_tensor(size))
    shape = [size if isinstance(size, int) else None for size in value.dims]
    if shape[axis] is not None:
        result = tf.ensure_shape(result, shape)  # Unlike `set_shape`, this stays off the marker.
    result.set_shape(shape)
    return result


def _own_block(builder: Builder, value: Value, split: Split) -> tf.Tensor:
    if value.remake:
        try:
            return value.remake(split)
        except NoRule:
            pass
    is_term = value.placement == SUM and REPLICATED not in value.forms
    if is_term and builder.config.shards_weights and shards.is_plain(value, split):
        term = tf.ensure_shape(value.tensor, value.integer_shape)
        block = shards.scatter_sum(builder, term, split, marks.BLOCK_SUMS)
        return tf.compat.v1.placeholder_with_default(block, shards.block_shape(split, term.shape))
    split.blocks.refuse_padding()  # The whole value's shape follows the batch's size anyway.
    tensor = whole(builder, value)
    if shards.is_plain(value, split):
        return shards.own_block(tensor, split, value.integer_shape)
    length = tf.shape(tensor)[split.axis]
    inner = split.inner(value.dims[split.axis])
    if inner is None:
        unit = sizes.as_tensor(split.outer * split.blocks.total)
        inner = sizes.unknown(lambda: tf.maximum(length // tf.maximum(unit, 1), 1))
    # Clamp the positions, so that an axis of length 1 still broadcasts.
    positions = tf.minimum(own_positions(builder, split, inner), length - 1)
    positions = tf.compat.v1.placeholder_with_default(positions, [None])
    return tf.gather(tensor, positions, axis=split.axis)
