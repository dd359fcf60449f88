"""Converts tensors of fixed shape to and from the blocks in which sharded state is held.

`scatter_sum` is a reduce-scatter, and `gather` an all-gather. The last block may be shorter than
the others, so it is padded while it travels.
"""

import functools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import marks, slices
from keras_xla_dist.core.graph.op_facts import wire_dtype
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import Split, Value


def is_plain(value: Value, split: Split) -> bool:
    """Returns whether `split` divides `value` as it would a sharded variable."""
    return (
        split.blocks.width is not None
        and value.shape is not None
        and len(value.integer_shape) == value.rank
        and value.dims[split.axis] == split.blocks.total
    )


def block_shape(split: Split, shape: Sequence[int]) -> list[int | None]:
    return _along(split, shape, None)


def own_block(tensor: tf.Tensor, split: Split, shape: Sequence[int]) -> tf.Tensor:
    """Returns this replica's block of a whole tensor."""
    begin = _along(split, [0] * len(shape), split.blocks.start())
    block = tf.slice(tensor, begin, _along(split, shape, split.blocks.held()))
    return tf.compat.v1.placeholder_with_default(block, block_shape(split, shape))


def own_places(indices: tf.Tensor, split: Split) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each row's index in this replica's block, or 0, and whether the row lies in it."""
    places = indices - tf.cast(split.blocks.start(), indices.dtype)
    is_own = (places >= 0) & (places < tf.cast(split.blocks.held(), indices.dtype))
    return tf.where(is_own, places, tf.zeros((), indices.dtype)), is_own


def block_of_slices(
    values: tf.Tensor, indices: tf.Tensor, split: Split, shape: list[int]
) -> tf.Tensor:
    """Adds up the slices that fall into this replica's block of a table."""
    if split.axis:
        return own_block(tf.math.unsorted_segment_sum(values, indices, shape[0]), split, shape)
    places, is_own = own_places(indices, split)
    values = slices.only_rows(is_own, values)
    block = tf.math.unsorted_segment_sum(values, places, split.blocks.held())
    block = tf.compat.v1.placeholder_with_default(block, [None, *shape[1:]])
    return marks.passed_through([block, values, places], marks.FromSlices())[0]


def scatter_sum(builder: Builder, term: tf.Tensor, split: Split, label: str) -> tf.Tensor:
    """Returns this replica's block of the sum of all replicas' terms."""
    count, shape = builder.replicas.count, term.shape.as_list()
    if _reads_in_place(builder):
        terms = marks.exchange([term] * count, "blocks", label)
        blocks = (tf.cast(own_block(t, split, shape), wire_dtype(t.dtype)) for t in terms)
        return tf.cast(functools.reduce(tf.add, blocks), term.dtype)
    table = tf.reshape(_widened(term, split, shape, count), [count, -1])
    (row,) = marks.exchange([table], "scatter", label)
    return _narrowed(row, split, shape, 1, split.blocks.held())


def gather(builder: Builder, block: tf.Tensor, split: Split, shape: Sequence[int]) -> tf.Tensor:
    """All-gathers the replicas' blocks into the whole tensor of `shape`."""
    count = builder.replicas.count
    if _reads_in_place(builder):
        blocks = marks.exchange([block] * count, "blocks", marks.UPDATES)
        return tf.reshape(tf.concat(blocks, split.axis), shape)
    label = marks.WEIGHTS if builder.config.shards_weights else marks.UPDATES
    length = math.prod(_along(split, shape, split.blocks.width))
    row = tf.reshape(_widened(block, split, shape, 1), [1, length])
    if builder.config.shares_memory or wire_dtype(row.dtype) == row.dtype:
        (rows,) = marks.exchange([row], "stack", label)
    else:
        rows = _in_words(row, lambda words: marks.exchange([words], "stack", label)[0], count)
    return _narrowed(rows, split, shape, count, shape[split.axis])


def _reads_in_place(builder: Builder) -> bool:
    """Returns whether each replica reads and joins the other replicas' blocks itself.

    It does so in shared memory, except with sharded weights, which are gathered once for all.
    """
    return builder.config.shares_memory and not builder.config.shards_weights


def _in_words(row: tf.Tensor, stack: Callable[[tf.Tensor], tf.Tensor], count: int) -> tf.Tensor:
    """Sends a dtype that no collective takes, such as bfloat16 or int8, packed into int64 words."""
    sent = tf.cast(row, tf.uint8) if row.dtype.is_bool else row
    length, per_word = row.shape[1], tf.int64.size // sent.dtype.size
    words = tf.reshape(tf.pad(sent, [[0, 0], [0, -length % per_word]]), [1, -1, per_word])
    received = tf.bitcast(stack(tf.bitcast(words, tf.int64)), sent.dtype)
    return tf.cast(tf.reshape(received, [count, words.shape[1] * per_word])[:, :length], row.dtype)


def _widened(tensor: tf.Tensor, split: Split, shape: Sequence[int], blocks: int) -> tf.Tensor:
    """Puts the split axis first, and pads it to a number of whole blocks."""
    assert split.blocks.width is not None
    tensor = tf.transpose(tensor, _swap(split, shape)) if split.axis else tensor
    if shape[split.axis] % split.blocks.width:
        missing = blocks * split.blocks.width - (tensor.shape[0] or split.blocks.held())
        tensor = tf.pad(tensor, [[0, missing]] + [[0, 0]] * (len(shape) - 1))
    return tensor


def _narrowed(
    rows: tf.Tensor, split: Split, shape: Sequence[int], blocks: int, length: int | tf.Tensor
) -> tf.Tensor:
    """Undoes `_widened`, for a tensor that has travelled as flat rows."""
    assert split.blocks.width is not None
    order = _swap(split, shape)
    widened = [blocks * split.blocks.width, *(shape[axis] for axis in order[1:])]
    tensor = tf.reshape(rows, widened)
    tensor = tensor[:length] if shape[split.axis] % split.blocks.width else tensor
    return tf.transpose(tensor, order) if split.axis else tensor


def _swap(split: Split, shape: Sequence[int]) -> list[int]:
    order = list(range(len(shape)))
    order[0], order[split.axis] = split.axis, 0
    return order


def _along(split: Split, entries: Sequence[int], entry: int | tf.Tensor | None) -> list:
    return [entry if axis == split.axis else other for axis, other in enumerate(entries)]
