"""Adds up sparse gradients (`tf.IndexedSlices`), within a replica and across replicas.

The sums have shapes that XLA can compile, and are made in the same order on all replicas.
"""

import math
from collections.abc import Callable

import tensorflow as tf

from keras_xla_dist.core.graph import marks

_SMALLEST_BUCKET = 256


def combine(
    gradient: tf.IndexedSlices, gather: Callable[[tf.Tensor], tf.Tensor], replicas: int
) -> tf.IndexedSlices:
    """All-gathers slices, and leaves one nonzero slice for each index, equal on all replicas.

    Each replica first adds up its own repeated indices, once. The rest are added in a fixed order.
    """
    indices, totals, is_first = sum_repeats(gradient.indices, gradient.values)
    indices, values = gather(tf.where(is_first, indices, -1)), gather(only_rows(is_first, totals))
    indices, values = _add_in_order(indices, values, replicas)
    return tf.IndexedSlices(values, indices, gradient.dense_shape)


def distinct(gradient: tf.IndexedSlices, among: tf.Tensor | None = None) -> tf.IndexedSlices:
    """Returns one summed slice for each distinct index in `among`, or else in `gradient`.

    `among` may lack an index of `gradient` only if that index's slices are zero.
    """
    indices, _ = tf.unique(tf.sort(gradient.indices if among is None else among))
    count = tf.size(indices)
    places = tf.minimum(tf.searchsorted(indices, gradient.indices), count - 1)
    totals = tf.math.unsorted_segment_sum(gradient.values, places, count)
    return tf.IndexedSlices(totals, indices, gradient.dense_shape)


def sum_repeats(indices: tf.Tensor, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the sorted indices, the total for each, and a flag on each first occurrence."""
    order = tf.argsort(indices)
    indices = tf.gather(indices, order)
    is_first = _starts_run(indices)
    run = tf.cumsum(tf.cast(is_first, tf.int32)) - 1
    totals = tf.math.unsorted_segment_sum(tf.gather(values, order), run, tf.size(indices))
    return indices, tf.gather(totals, run), is_first


def only_rows(keep: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Zeroes the rows of `values` for which `keep` is false."""
    keep = tf.reshape(keep, [-1] + [1] * (values.shape.rank - 1))
    return tf.where(keep, values, tf.zeros((), values.dtype))


def pad_to_bucket(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Pads the number of slices to a power of two with zeros, so that XLA compiles few shapes."""
    indices, values = gradient.indices, gradient.values
    length = tf.size(indices)
    buckets = tf.constant([2**power for power in range(int(math.log2(_SMALLEST_BUCKET)), 31)])
    missing = tf.reduce_min(tf.where(buckets >= length, buckets, buckets[-1])) - length
    padded = tf.pad(values, [[0, missing]] + [[0, 0]] * (values.shape.rank - 1))
    padded.set_shape([None, *values.shape[1:]])
    indices = marks.bucketed(with_zeros(indices, after=missing))
    return tf.IndexedSlices(marks.bucketed(padded), indices, gradient.dense_shape)


def _starts_run(sorted_indices: tf.Tensor) -> tf.Tensor:
    is_new = tf.not_equal(sorted_indices, tf.roll(sorted_indices, 1, 0))
    return is_new | tf.equal(tf.range(tf.size(sorted_indices)), 0)


def _add_in_order(
    indices: tf.Tensor, values: tf.Tensor, most_repeats: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Moves each index's total to its first occurrence. Index -1 marks unused slices."""
    length = tf.size(indices)
    positions = tf.range(length)
    order = tf.argsort(indices, stable=True)
    indices, values = tf.gather(indices, order), tf.gather(values, order)
    for power in range(math.ceil(math.log2(most_repeats))):
        ahead = tf.minimum(positions + 2**power, length - 1)
        same = tf.equal(indices, tf.gather(indices, ahead)) & (positions + 2**power < length)
        values += only_rows(same, tf.gather(values, ahead))
    return tf.maximum(indices, 0), only_rows(_starts_run(indices), values)


def with_zeros(vector: tf.Tensor, before: int = 0, after: int | tf.Tensor = 0) -> tf.Tensor:
    """Pads a vector of indices with zeros by concatenation, since GPUs have no `Pad` for int64."""
    return tf.concat([tf.zeros([before], vector.dtype), vector, tf.zeros([after], vector.dtype)], 0)
