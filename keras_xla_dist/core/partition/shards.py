"""Moves tensors of fixed shape to and from the blocks in which sharded state is held."""

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import marks
from keras_xla_dist.core.graph.op_facts import wire_dtype
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import Split, Value


def is_plain(value: Value, split: Split) -> bool:
    """Whether `split` divides `value` as it would a sharded variable."""
    return (
        split.blocks.width is not None
        and value.shape is not None
        and len(value.integer_shape) == value.rank
        and value.dims[split.axis] == split.blocks.total
    )


def own_block(tensor: tf.Tensor, split: Split, shape: Sequence[int]) -> tf.Tensor:
    begin = _along(split, [0] * len(shape), split.blocks.start())
    block = tf.slice(tensor, begin, _along(split, shape, split.blocks.held()))
    return tf.compat.v1.placeholder_with_default(block, _along(split, shape, None))


def block_of_slices(
    values: tf.Tensor, indices: tf.Tensor, split: Split, shape: list[int]
) -> tf.Tensor:
    """Adds up the slices that fall into this replica's block of a table."""
    if split.axis:
        return own_block(tf.math.unsorted_segment_sum(values, indices, shape[0]), split, shape)
    own, held = tf.cast(indices, tf.int32) - split.blocks.start(), split.blocks.held()
    block = tf.math.unsorted_segment_sum(values, tf.where(own < held, own, -1), held)
    return tf.compat.v1.placeholder_with_default(block, [None, *shape[1:]])


def scatter_sum(builder: Builder, term: tf.Tensor, split: Split, label: str) -> tf.Tensor:
    """Returns this replica's block of the sum of all replicas' terms."""
    count, shape = builder.replicas.count, term.shape.as_list()
    if builder.config.shares_memory:
        terms = marks.exchange([term] * count, "blocks", label)
        blocks = (tf.cast(own_block(t, split, shape), wire_dtype(t.dtype)) for t in terms)
        return tf.cast(functools.reduce(tf.add, blocks), term.dtype)
    table = tf.reshape(_widened(term, split, shape, count), [count, -1])
    (row,) = marks.exchange([table], "scatter", label)
    return _narrowed(row, split, shape, 1, split.blocks.held())


def gather(builder: Builder, block: tf.Tensor, split: Split, shape: Sequence[int]) -> tf.Tensor:
    count = builder.replicas.count
    if builder.config.shares_memory:
        blocks = marks.exchange([block] * count, "blocks", marks.UPDATES)
        return tf.reshape(tf.concat(blocks, split.axis), shape)
    length = math.prod(_along(split, shape, split.blocks.width))
    row = tf.reshape(_widened(block, split, shape, 1), [1, length])
    sent = tf.cast(row, wire_dtype(row.dtype))
    (rows,) = marks.exchange([sent], "stack", marks.UPDATES)
    return _narrowed(tf.cast(rows, row.dtype), split, shape, count, shape[split.axis])


def _widened(tensor: tf.Tensor, split: Split, shape: Sequence[int], blocks: int) -> tf.Tensor:
    """Puts the split axis first, and pads it to a number of whole blocks."""
    assert split.blocks.width is not None
    tensor = tf.transpose(tensor, _swap(split, shape))
    if shape[split.axis] % split.blocks.width:
        missing = blocks * split.blocks.width - (tensor.shape[0] or split.blocks.held())
        tensor = tf.pad(tensor, [[0, missing]] + [[0, 0]] * (len(shape) - 1))
    return tensor


def _narrowed(
    rows: tf.Tensor, split: Split, shape: Sequence[int], blocks: int, length: int | tf.Tensor
) -> tf.Tensor:
    """The inverse of `_widened`, for what has travelled as flat rows."""
    assert split.blocks.width is not None
    order = _swap(split, shape)
    widened = [blocks * split.blocks.width, *(shape[axis] for axis in order[1:])]
    return tf.transpose(tf.reshape(rows, widened)[:length], order)


def _swap(split: Split, shape: Sequence[int]) -> list[int]:
    order = list(range(len(shape)))
    order[0], order[split.axis] = split.axis, 0
    return order


def _along(split: Split, entries: Sequence[int], entry: int | tf.Tensor | None) -> list:
    return [entry if axis == split.axis else other for axis, other in enumerate(entries)]
