"""Packs all the tensors that a replica gives to an all-gather into one flat buffer.

The replicas' tensors may differ in their number of rows, but a collective needs equal sizes. So the
buffers are padded to one length, and each starts with a head that says what it holds.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST
from keras_xla_dist.core.comm.forecast import Collective
from keras_xla_dist.words import size_in_words

# The buffer's dtype. It holds any byte's value, and its size divides that of all larger dtypes.
UNIT = tf.float16
COLLECTIVE: Collective = "gather", UNIT
_UNITS_OF_INTEGER = tf.int64.size // UNIT.size
# The lengths that a buffer may have. Each length takes a collective key, so there are few.
_LENGTHS = sorted({1024 * int(1.0625**power) for power in range(240)})


class GatherBuffer:
    """Holds one replica's tensors for an all-gather, and unpacks the gathered result.

    The buffer's head has a zero, the buffer's length, the sender's id, and each tensor's rows.
    """

    def __init__(self, replica: int, count: int, tensors: Sequence[tf.Tensor]) -> None:
        self._tensors = tensors
        self._pieces = [tf.reshape(_converted(tensor, UNIT), [-1]) for tensor in tensors]
        self._shapes = [tf.shape(tensor) for tensor in tensors]
        self._head_size = (3 + len(tensors)) * _UNITS_OF_INTEGER
        with tf.device(HOST):
            self.rows = rows = [shape[0] for shape in self._shapes]
            widths = (tf.reduce_prod(tf.cast(shape[1:], tf.int64)) for shape in self._shapes)
            units = [n * _units_in(t.dtype) for n, t in zip(widths, tensors, strict=True)]
            sizes = (tf.cast(n, tf.int64) * width for n, width in zip(rows, units, strict=True))
            used = sum(sizes, tf.constant(self._head_size, tf.int64))
            with tf.control_dependencies([_require_room(used, count)]):
                self._used = tf.cast(tf.identity(used), tf.int32)
            self._widths = [tf.cast(width, tf.int32) for width in units]
            self.length = tf.gather(_LENGTHS, tf.searchsorted(_LENGTHS, self._used[None]))[0]
            head = tf.cast(tf.stack([0, self.length, replica, *rows]), tf.int64)
            self._head = tf.reshape(tf.bitcast(head, UNIT), [-1])

    def packed(self, length: tf.Tensor) -> tf.Tensor:
        """Returns the buffer, padded or cut to `length`."""
        with tf.device(HOST):
            length = tf.cast(length, tf.int32)
            missing = tf.maximum(length - self._used, 0)
        return tf.concat([self._head, *self._pieces, tf.zeros([missing], UNIT)], 0)[:length]

    def heads(self, gathered: tf.Tensor, count: int) -> tf.Tensor:
        return tf.reshape(gathered, [count, -1])[:, : self._head_size]

    def contents(self, gathered: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Reads each replica's place among the gathered buffers, and its rows, from the heads."""
        heads = self.heads(gathered, count)
        with tf.device(HOST):
            table = tf.cast(_integers(heads), tf.int32)
            places = tf.math.invert_permutation(table[:, 2])
            return places, tf.gather(table[:, 3:], places)

    def unpacked(self, gathered: tf.Tensor, places: Any, rows: Any) -> list[list[tf.Tensor]]:
        """Takes apart all replicas' buffers, and returns each tensor's blocks by replica."""
        size = tf.size(gathered)
        with tf.device(HOST):
            places, rows = tf.cast(places, tf.int32), tf.convert_to_tensor(rows, tf.int32)
            count = places.shape[0]
            sizes = rows * tf.convert_to_tensor(self._widths, tf.int32)
            starts = tf.cumsum(sizes, 1, exclusive=True) + places[:, None] * (size // count)
            facts = tf.stack([starts + self._head_size, sizes, rows], 2)
            facts = tf.unstack(tf.reshape(facts, [-1, 1]), 3 * count * len(self._tensors))
        columns: list[list[tf.Tensor]] = [[] for _ in self._tensors]
        for place in range(count * len(columns)):
            index, (start, units, own) = place % len(columns), facts[3 * place : 3 * place + 3]
            like, shape = self._tensors[index], tf.concat([own, self._shapes[index][1:]], 0)
            block = tf.slice(gathered, start, units)
            if _units_in(like.dtype) > 1:
                block = tf.reshape(block, [-1, _units_in(like.dtype)])
            block = tf.reshape(_converted(block, like.dtype), shape)
            block.set_shape(tf.TensorShape([None]).concatenate(like.shape[1:]))
            columns[index].append(block)
        return columns


def _require_room(units: tf.Tensor, count: int) -> tf.Operation | None:
    """Asserts that every position in the gathered buffers fits a 32-bit integer."""
    most = max(length for length in _LENGTHS if length * count < 2**31)
    message = (
        f"The step gathers more than {size_in_words(most * UNIT.size)} from one of {count} "
        "replicas, which is the most that one exchange can carry. Use a smaller batch, or "
        '`Options(sparse="dense")` if these are the gradients of an embedding.'
    )
    return tf.raw_ops.Assert(condition=units <= most, data=[message])


def needs(heads: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the zero that each head starts with, and the length that it asks for."""
    return heads[:, 0], _integers(heads)[:, 1]


def _integers(heads: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.reshape(heads, [heads.shape[0], -1, _UNITS_OF_INTEGER]), tf.int64)


def _units_in(dtype: tf.DType) -> int:
    return max(dtype.size // UNIT.size, 1)


def _converted(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    is_narrow = min(dtype.size, tensor.dtype.size) < UNIT.size
    return (tf.cast if is_narrow else tf.bitcast)(tensor, dtype)
