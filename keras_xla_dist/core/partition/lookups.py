"""Looks up rows in a table that is sharded by rows, without moving the table.

The replicas all-gather their distinct ids. Each fills in the rows that it owns, and an all-reduce
gives all replicas all rows. So all replicas do the same work and send the same bytes, whoever owns
the frequent ids.
"""

import math

import tensorflow as tf

from keras_xla_dist.core.graph import marks, slices
from keras_xla_dist.core.partition import emitting, exchange, moves, shards
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import LOCAL, REPLICATED, Split, Value, highest_source

_ID_BYTES = 8


def is_lookup(builder: Builder, op: tf.Operation, inputs: list[Value]) -> bool:
    """Returns whether `op` gathers rows of a table that is sharded by rows."""
    if op.type != "GatherV2" or op.get_attr("batch_dims") or builder.at.paths_differ:
        return False
    table, indices = inputs[:2]
    return (
        table.split is not None
        and table.split.axis == 0
        and shards.is_plain(table, table.split)
        and tf.get_static_value(op.inputs[2]) == 0
        and not indices.is_shard
        and (indices.shape is not None or indices.placement is LOCAL)
    )


def look_up(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Partitions a gather for which `is_lookup` holds."""
    table, indices = inputs[:2]
    if not indices.split and indices.placement is not LOCAL:
        indices = moves.placed(builder, indices, REPLICATED)
    own = tf.cast(indices.tensor, tf.int64)
    flat = tf.reshape(own, [-1])
    with marks.exchanges_with(cause=marks.Cause(op, _most_bytes(builder, table, indices))):
        if indices.placement is REPLICATED:
            shape = tf.concat([tf.shape(own), table.integer_shape[1:]], 0)
            rows = tf.reshape(_rows(builder, table, flat), shape)
        else:
            ids = _distinct(exchange.all_gather(builder, _distinct(flat), marks.IDS))
            places = tf.reshape(tf.searchsorted(ids, flat), tf.shape(own))
            rows = tf.gather(_rows(builder, table, ids), places)
    rows = tf.cast(rows, table.dtype)
    rows = rows if indices.placement is REPLICATED else marks.bucketed(rows)
    known = None if indices.shape is None else [*indices.dims, *table.dims[1:]]
    source = highest_source(inputs)
    value = emitting.describe(rows, op.outputs[0], indices.placement, source, known)
    return [emitting.with_rows(builder, value)]


def _distinct(ids: tf.Tensor) -> tf.Tensor:
    return tf.unique(tf.sort(ids)).y


def _rows(builder: Builder, table: Value, ids: tf.Tensor) -> tf.Tensor:
    """Returns the table's rows at `ids`, which must be the same on all replicas."""
    assert isinstance(table.placement, Split)
    places, is_own = shards.own_places(ids, table.placement)
    is_narrow = table.dtype.size == 1 and builder.replicas.have_own_memory
    rows = (_narrow_rows if is_narrow else tf.gather)(table.tensor, places)
    if rows.dtype.is_integer:  # Floats hold quantised values exactly, in half the bytes of int64.
        rows = tf.cast(rows, tf.float32)
    return exchange.all_sum(builder, [slices.only_rows(is_own, rows)], marks.TABLE_ROWS)[0]


def _narrow_rows(table: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Gathers rows of a one-byte dtype, for which GPUs have no kernel.

    Pairs of bytes are bitcast to float16, which copies nothing. Rows of odd length are cast.
    """
    row = table.shape[1:]
    if row.num_elements() % 2:
        return tf.cast(tf.gather(tf.cast(table, tf.float16), places), table.dtype)
    pairs = tf.bitcast(tf.reshape(table, [-1, row.num_elements() // 2, 2]), tf.float16)
    return tf.reshape(tf.bitcast(tf.gather(pairs, places), table.dtype), [-1, *row])


def _most_bytes(builder: Builder, table: Value, indices: Value) -> int:
    """Estimates the bytes that a replica receives if no id repeats. An all-reduce counts twice."""
    count = indices.typical_size
    if indices.shape is None:
        shape, config = list(indices.tensor.shape or ())[1:], builder.config
        count = config.typical_rows * math.prod(size or config.typical_length for size in shape)
    length = table.integer_shape[0]
    return min(count, length) * (2 * table.typical_bytes // length + _ID_BYTES)
