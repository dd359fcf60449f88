"""Sums and gathers across worker processes, in as few round trips as they allow.

A strategy gives every call a new instance key, which costs a round trip to the leader and a
record that is never freed. Workers make the same calls in the same order, one at a time, so calls
of one kind and size can share a key, however often each worker traces.
"""

import concurrent.futures
import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from keras_xla_dist.core.replicas import Replicas

T = TypeVar("T")
# Far above the keys that a strategy counts through. The modulus is prime.
_FIRST_KEY, _KEY_MODULUS = 2**30, 2**30 - 35
# Gathered tensors travel as one buffer of this dtype, whose size divides that of all the others.
_UNIT = tf.float16
# Buffers are whole blocks long, so that lengths which keep changing need few keys.
_BLOCK = 1024


def instance_key(kind: str, flat: tf.Tensor) -> tf.Tensor:
    """Returns the key for a "sum" or a "gather" of this dtype and size."""
    code = 2 * flat.dtype.as_datatype_enum + (kind == "gather")
    size = tf.size(flat, tf.int64)
    with tf.device("CPU:0"):
        return tf.cast((size * 64 + code) % _KEY_MODULUS + _FIRST_KEY, tf.int32)


class Collectives:
    """The group of a `MultiWorkerMirroredStrategy`. Takes and returns a value for each device."""

    def __init__(self, replicas: Replicas, options: Any) -> None:
        self._launchers = replicas.strategy.extended._cross_device_ops._launchers
        self._replicas = replicas
        self._options = options

    def sum(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self._on_each_device(self._sum, parts)

    def gather(self, parts: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        """Concatenates each of several tensors along its first axis, with two collectives."""
        if any(tensor.dtype == tf.string for tensor in parts[0]):
            raise TypeError(
                "The step gathers strings, which cannot travel between workers. Turn them into "
                "ids first, for example with `keras.layers.StringLookup`."
            )
        return self._on_each_device(self._gather, parts)

    def _sum(self, launcher: Any, tensor: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(tensor, [-1])
        total = _keyed(launcher, "sum", flat).all_reduce(flat, None, self._options)
        return tf.reshape(total, tf.shape(tensor))

    def _gather(self, launcher: Any, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        count = self._replicas.count

        def gathered(flat: tf.Tensor) -> tf.Tensor:
            return _keyed(launcher, "gather", flat)._all_gather(flat, self._options)

        pieces = [tf.reshape(tf.bitcast(tensor, _UNIT), [-1]) for tensor in tensors]
        own = tf.stack([*map(tf.size, pieces), *(tf.shape(tensor)[0] for tensor in tensors)])
        table = tf.cast(tf.reshape(gathered(tf.cast(own, tf.int64)), [count, -1]), tf.int32)
        sizes, rows = tf.split(table, 2, axis=1)
        used = tf.reduce_sum(sizes, 1, keepdims=True)
        length = (tf.reduce_max(used) // _BLOCK + 1) * _BLOCK
        padding = tf.zeros([length - tf.reduce_sum(own[: len(pieces)])], _UNIT)
        buffer = gathered(tf.concat([*pieces, padding], 0))

        stride = len(pieces) + 1
        layout = tf.reshape(tf.concat([sizes, length - used], 1), [count * stride])
        received = tf.split(buffer, layout, num=count * stride)
        total_rows = tf.reduce_sum(rows, 0)
        return [
            _restored(tf.concat(received[index::stride], 0), tensor, total_rows[index : index + 1])
            for index, tensor in enumerate(tensors)
        ]

    def _on_each_device(self, work: Callable[[Any, Any], T], parts: Sequence[Any]) -> list[T]:
        def run(launcher: Any, device: str, part: Any) -> T:
            with tf.device(device):
                return work(launcher, part)

        columns = self._launchers, self._replicas.devices, parts
        if not tf.executing_eagerly() or len(parts) == 1:
            return list(map(run, *columns))
        with concurrent.futures.ThreadPoolExecutor(len(parts)) as pool:  # Each waits for all.
            return list(pool.map(run, *columns))


def _keyed(launcher: Any, kind: str, flat: tf.Tensor) -> Any:
    launcher, key = copy.copy(launcher), instance_key(kind, flat)
    launcher._next_instance_key = lambda: key
    return launcher


def _restored(units: tf.Tensor, like: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    if like.dtype != _UNIT:
        units = tf.bitcast(tf.reshape(units, [-1, like.dtype.size // _UNIT.size]), like.dtype)
    result = tf.reshape(units, tf.concat([rows, tf.shape(like)[1:]], 0))
    result.set_shape(tf.TensorShape([None]).concatenate(like.shape[1:]))
    return result
