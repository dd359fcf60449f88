"""Reads batches from arrays in memory.

Slicing the arrays directly is faster than Keras's `tf.data` pipeline for small batches. It also
lets other workers and resumed runs repeat a shuffle, and skip batches without reading them.
"""

import collections
import concurrent.futures
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.integration.data import checksums
from keras_xla_dist.integration.data.progress import Progress
from keras_xla_dist.integration.data.reconciler import Origin
from keras_xla_dist.integration.data.sources import IndexedPass, Source, within_batches
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private

# Below this, slicing a batch takes less time than fetching it from another thread.
_SMALL_BATCH_BYTES = 2**20
_BATCHES_AHEAD = 3


class ArraySource(Source):
    """Gives the batches of Keras's array adapter, sliced on demand from the user's arrays."""

    has_memory = False

    def __init__(self, engine: Engine, adapter: Any, progress: Progress) -> None:
        super().__init__(engine, adapter, progress)
        self._shuffle = keras_private.array_shuffle.of(adapter)
        self._inputs = keras.tree.lists_to_tuples(keras_private.array_inputs.of(adapter))
        self._rows, self._size = keras_private.array_rows.of(adapter), adapter.batch_size
        arrays = tf.nest.flatten(self._inputs)
        self._has_small_batches = (
            all(map(_is_numeric, arrays))
            and sum(array[:1].nbytes for array in arrays) * self._size <= _SMALL_BATCH_BYTES
        )

    @property
    def origin(self) -> Origin:
        return Origin(lambda: False, lambda: False, lambda: self._contents)

    def _first_batch(self) -> Any:
        return self._take(self._columns, slice(0, min(self._size, self._rows)))

    def _iterator(self) -> Iterator[Any]:
        is_seeded = self._shuffle and self.progress.shuffle_seed is not None
        is_quicker = self._has_small_batches and self._shuffle != "batch"
        if not (is_seeded or is_quicker or self._engine.has_peers):
            return super()._iterator()
        draw = self._seeded_rows if is_seeded else self._keras_order
        return IndexedPass(draw, self._read, lambda _: self._adapter.num_batches)

    def _keras_order(self) -> np.ndarray | None:
        """Returns the order of rows that Keras would give an epoch, if it shuffles."""
        return next(iter(self._orders)).numpy() if self._shuffle else None

    def _seeded_rows(self) -> np.ndarray:
        order = self._seeded_order(self._rows)
        return within_batches(order, self._size) if self._shuffle == "batch" else order

    def _read(self, order: np.ndarray | None, first: int) -> Iterator[Any]:
        starts = range(first * self._size, self._rows, self._size)
        slices = (slice(start, min(start + self._size, self._rows)) for start in starts)
        selections = slices if order is None else (order[rows] for rows in slices)
        take = functools.partial(self._take, self._columns)
        if self._has_small_batches:
            yield from map(take, selections)
            return
        # Its threads end when it is freed.
        pool = concurrent.futures.ThreadPoolExecutor(_BATCHES_AHEAD)
        coming: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        for rows in selections:
            coming.append(pool.submit(take, rows))
            if len(coming) > _BATCHES_AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()

    @functools.cached_property
    def _contents(self) -> list[str]:
        arrays = filter(_is_numeric, tf.nest.flatten(self._inputs))
        return [f"rows with checksum {checksums.of_contents(array)}" for array in arrays]

    @functools.cached_property
    def _orders(self) -> tf.data.Dataset:
        rows = np.arange(self._rows)
        adapter = keras_private.ArrayDataAdapter(rows, batch_size=len(rows), shuffle=True)
        options = tf.data.Options()
        options.autotune.enabled = False
        return adapter.get_tf_dataset().with_options(options)

    @functools.cached_property
    def _columns(self) -> list[Any]:
        def column(array: Any) -> Any:
            if array is None or _is_numeric(array):
                return array
            converted = keras_private.sliceable(array, target_backend="tensorflow")
            if isinstance(converted, tuple):  # Keras's wrapper around a sparse tensor.
                converted = converted.sparse  # type: ignore[attr-defined]
            elif not tf.is_tensor(converted) and not _is_numeric(converted):
                converted = tf.convert_to_tensor(converted)
            return keras_private.sliceable(converted)

        with tf.device("CPU:0"):
            return [column(array) for array in tf.nest.flatten(self._inputs)]

    def _take(self, columns: list[Any], rows: slice | np.ndarray) -> Any:
        def take(column: Any) -> Any:
            part = None if column is None else column[rows]
            if not isinstance(part, np.ndarray):
                return part
            is_float = part.dtype.kind == "f"
            return tf.constant(part.astype(keras.config.floatx(), copy=False) if is_float else part)

        with tf.device("CPU:0"):
            return tf.nest.pack_sequence_as(self._inputs, [take(column) for column in columns])


def _is_numeric(array: Any) -> bool:
    return type(array) in (np.ndarray, np.memmap) and array.dtype.kind in "biuf"
