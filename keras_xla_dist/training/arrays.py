"""Reads batches from in-memory data in ways that Keras's own pipeline cannot."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.training.keras_private import keras_private

# Below this, slicing a batch takes less time than fetching it from `tf.data`'s threads.
_SMALL_BATCH_BYTES = 2**20


class SmallBatches:
    """The batches of numeric arrays, sliced on demand, in the order that Keras gives them."""

    def __init__(self, adapter: Any) -> None:
        self._inputs = keras.tree.lists_to_tuples(adapter._inputs)
        self._rows, self._batch_size = adapter._num_samples, adapter.batch_size
        self._orders = None
        if adapter._shuffle:
            rows = np.arange(self._rows)
            self._orders = keras_private.ArrayDataAdapter(
                rows, batch_size=len(rows), shuffle=True
            ).get_tf_dataset()
            options = tf.data.Options()
            options.autotune.enabled = False
            self._orders = self._orders.with_options(options)

    @staticmethod
    def suit(adapter: Any) -> bool:
        if not isinstance(adapter, keras_private.ArrayDataAdapter) or adapter._shuffle == "batch":
            return False
        arrays = keras.tree.flatten(adapter._inputs)
        if not all(type(array) is np.ndarray and array.dtype.kind in "biuf" for array in arrays):
            return False
        return sum(array[:1].nbytes for array in arrays) * adapter.batch_size <= _SMALL_BATCH_BYTES

    def __iter__(self) -> Iterator[Any]:
        return self.in_order(None if self._orders is None else next(iter(self._orders)).numpy())

    def in_order(self, order: np.ndarray | None) -> Iterator[Any]:
        arrays, floatx = tf.nest.flatten(self._inputs), keras.config.floatx()
        for start in range(0, self._rows, self._batch_size):
            rows = slice(start, start + self._batch_size)
            parts = (array[rows if order is None else order[rows]] for array in arrays)
            with tf.device("CPU:0"):
                tensors = [
                    tf.constant(part.astype(floatx, copy=False) if part.dtype.kind == "f" else part)
                    for part in parts
                ]
            yield tf.nest.pack_sequence_as(self._inputs, tensors)


def shuffled_alike(adapter: Any, seed: list[int]) -> Iterator[Any]:
    """Yields an epoch of arrays or of a `PyDataset`, in an order that depends only on `seed`."""
    generator = np.random.default_rng(seed)
    if not isinstance(adapter, keras_private.ArrayDataAdapter):
        for index in generator.permutation(adapter.num_batches):
            yield adapter._standardize_batch(adapter.py_dataset[index])
    elif SmallBatches.suit(adapter):
        yield from SmallBatches(adapter).in_order(generator.permutation(adapter._num_samples))
    else:
        order = generator.permutation(adapter._num_samples)
        shuffled = keras.tree.map_structure(
            lambda column: None if column is None else column[order],
            keras_private.sliceable(adapter._inputs),
        )
        columns = keras.utils.unpack_x_y_sample_weight(shuffled)
        yield from keras_private.ArrayDataAdapter(
            *columns, batch_size=adapter.batch_size
        ).get_tf_dataset()
