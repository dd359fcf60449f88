"""Reads the arrays or strings that a keras-hub task was given, in a new order in each epoch.

The dataset gathers each batch's rows by a permutation that is held in a variable. So the order can
change between passes without a new dataset.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data import batches, checksums
from keras_xla_dist.integration.data.datasets import DatasetSource
from keras_xla_dist.integration.data.pipelines import Pipeline
from keras_xla_dist.integration.data.progress import Progress
from keras_xla_dist.integration.data.reconciler import Origin
from keras_xla_dist.integration.data.sources import IndexedPass, within_batches
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.workers import agreement

_ROWS = "_kxd_rows"


class TaskRows:
    """Holds rows in memory, and makes datasets whose order can be set before each pass.

    Args:
        arrays: A structure of tensors or NumPy arrays that have equally many rows.
    """

    def __init__(self, arrays: Any, batch_size: int) -> None:
        self.arrays = arrays
        self.batch_size = batch_size
        counts = {array.shape[0] for array in batches.leaves(arrays)}
        if len(counts) != 1:
            raise ValueError(f"All arrays must have equally many rows. Received: {counts} rows.")
        self.count: int = counts.pop()
        with tf.device("CPU:0"):  # A `tf.Variable` would be mirrored within a strategy's scope.
            self._order = tf.raw_ops.VarHandleOp(
                dtype=tf.int64, shape=[self.count], shared_name=tf_private.anonymous_name()
            )
        self.reorder(np.arange(self.count))

    @staticmethod
    def behind(data: Any) -> "TaskRows | None":
        """Returns the rows that `data` reads, if it is one of this class's datasets."""
        return getattr(data, _ROWS, None) if isinstance(data, tf.data.Dataset) else None

    def reorder(self, order: np.ndarray) -> None:
        with tf.device("CPU:0"):
            tf.raw_ops.AssignVariableOp(resource=self._order, value=tf.constant(order, tf.int64))

    def traced(self, preprocess: Callable[..., Any]) -> tf.data.Dataset:
        """Returns a dataset that applies `preprocess` to each batch inside its graph."""

        def sliceable(tensor: Any) -> Any:
            is_sparse = isinstance(tensor, tf.SparseTensor)  # `tf.gather` takes all other kinds.
            return keras_private.sliceable(tensor) if is_sparse else tensor

        columns = [sliceable(tensor) for tensor in tf.nest.flatten(self.arrays)]

        def take(start: tf.Tensor) -> Any:
            rows = self._read_order()[start : start + self.batch_size]
            parts = [
                None if c is None else tf.gather(c, rows) if tf.is_tensor(c) else c[rows]
                for c in columns
            ]
            return tf.nest.pack_sequence_as(self.arrays, parts)

        raw = tf.data.Dataset.range(0, self.count, self.batch_size).map(take)
        dataset = raw.map(preprocess, num_parallel_calls=tf.data.AUTOTUNE)
        if Pipeline(dataset).draws():  # Threads would race for the random numbers.
            dataset = raw.map(preprocess)
        return self._marked(dataset)

    def in_python(self, preprocess: Callable[[Any], Any]) -> tf.data.Dataset:
        """Returns a dataset that calls `preprocess` in Python on each batch of NumPy arrays."""
        starts = range(0, self.count, self.batch_size)

        def generate() -> Iterator[Any]:
            order = self._read_order().numpy()
            for rows in (order[start : start + self.batch_size] for start in starts):
                parts = [array[rows] for array in tf.nest.flatten(self.arrays)]
                batch = preprocess(tf.nest.pack_sequence_as(self.arrays, parts))
                yield keras.tree.lists_to_tuples(batch if isinstance(batch, tuple) else (batch,))

        specs = keras_private.data_adapter(generate()).get_tf_dataset().element_spec
        dataset = tf.data.Dataset.from_generator(generate, output_signature=specs)
        return self._marked(dataset.apply(tf.data.experimental.assert_cardinality(len(starts))))

    def _read_order(self) -> tf.Tensor:
        order = tf.raw_ops.ReadVariableOp(resource=self._order, dtype=tf.int64)
        return tf.ensure_shape(order, [self.count])

    def _marked(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        dataset = dataset.prefetch(tf.data.AUTOTUNE)
        setattr(dataset, _ROWS, self)
        return dataset


class TaskSource(DatasetSource):
    """Reads a dataset of `TaskRows`, whose order follows from a seed and the epoch.

    Args:
        shuffle: The argument of `fit`.
    """

    def __init__(
        self, engine: Engine, adapter: Any, progress: Progress, rows: TaskRows, shuffle: Any
    ) -> None:
        super().__init__(engine, adapter, progress, class_weight=None, predicts=False)
        self._rows = rows
        self._shuffle = shuffle
        self._epochs = itertools.count(progress.first_epoch)
        if engine.has_peers:
            agreement.require_same_contents(
                engine, {"rows": rows.count, "batch_size": rows.batch_size, "shuffle": shuffle}
            )

    @property
    def origin(self) -> Origin:
        def contents() -> list[str]:
            arrays = tf.nest.flatten(self._rows.arrays, expand_composites=True)
            sums = (checksums.of_contents(array) for array in arrays if array is not None)
            return [f"rows with checksum {number}" for number in sums]

        return Origin(super().origin.draws, contents=contents, shows_all_rows=True)

    def begin_epoch(self) -> None:
        if not self._needs_order:  # Otherwise a callback counts the epochs.
            self.progress.epoch = next(self._epochs)

    def _first_batch(self) -> Any:
        return next(iter(self._dataset), None)

    def _iterator(self) -> Iterator[Any]:
        dataset = self._next_dataset()

        def read(order: np.ndarray, first: int) -> Iterator[Any]:
            self._rows.reorder(order)
            iterator = iter(dataset)
            # A random preprocessor's draws follow from those for the earlier batches.
            for _ in itertools.islice(iterator, first):
                pass
            return iterator

        return IndexedPass(self._order, read, lambda _: self._adapter.num_batches)

    def _order(self) -> np.ndarray:
        rows = self._rows
        if not self._shuffle:
            return np.arange(rows.count)
        # Keras's own shuffle of arrays would repeat one order in all epochs under a global seed.
        order = self._seeded_order(rows.count)
        return within_batches(order, rows.batch_size) if self._shuffle == "batch" else order
