"""Chooses how the user's data is read, and in what order."""

import functools
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.training.data.arrays import Arrays
from keras_xla_dist.training.data.batches import Batch
from keras_xla_dist.training.data.feed import Feed, release_in_background
from keras_xla_dist.training.data.progress import Progress
from keras_xla_dist.training.data.py_datasets import OrderedReader
from keras_xla_dist.training.engine import Engine
from keras_xla_dist.training.keras_private import keras_private

_OWN_SHARDING = (
    tf.data.experimental.AutoShardPolicy.FILE,
    tf.data.experimental.AutoShardPolicy.OFF,
)


class Source:
    """The data of one of Keras's adapters, as a `Feed` for each pass over it.

    Arrays and a finite `PyDataset` are read by index where the order must be known: to other
    workers, or to a run that resumes this one.

    Args:
        class_weight: For a distributed dataset, to which Keras cannot add them.
    """

    def __init__(self, engine: Engine, adapter: Any, class_weight: Any, progress: Progress) -> None:
        self._engine = engine
        self._adapter = adapter
        self._progress = progress
        self._weigh = None if class_weight is None else keras_private.class_weigher(class_weight)
        self._waiting: Feed | None = None
        self._reader: OrderedReader | None = None
        self._shuffler: random.Random | None = None
        self.length: int | None = adapter.num_batches
        self.is_sharded = False
        is_arrays = isinstance(adapter, keras_private.ArrayDataAdapter)
        self._arrays = Arrays(adapter) if is_arrays else None
        if is_arrays:
            return
        if engine.has_peers and _shards_itself(self._dataset):
            distribute = engine.replicas.strategy.experimental_distribute_dataset
            self._dataset, self.length = distribute(self._dataset), None
        self.is_sharded = isinstance(self._dataset, tf.distribute.DistributedDataset)

    @functools.cached_property
    def _dataset(self) -> Any:
        return self._adapter.get_tf_dataset()

    def peek(self) -> Batch | None:
        """Returns a batch, and leaves all passes as they would have been."""
        if self._arrays:
            return Feed(self._engine, iter([self._arrays.first_batch()])).peek()
        if hasattr(self._adapter, "py_dataset"):
            first = keras_private.standardize_batch.of(self._adapter)(self._adapter.py_dataset[0])
            return Feed(self._engine, iter([first])).peek()
        self._waiting = self.start_pass()
        return self._waiting.peek()

    def start_pass(self) -> Feed:
        if self._waiting is not None:
            feed, self._waiting = self._waiting, None
            return feed
        return Feed(self._engine, self._iterator(), self.is_sharded, self._weigh)

    def begin_epoch(self) -> None:
        """Comes before the adapter's own, which would start reading a `PyDataset`."""
        needs_order = self._progress.is_backed_up or self._engine.has_peers
        if (
            needs_order
            and self.length
            and not self._reader
            and hasattr(self._adapter, "py_dataset")
        ):
            self._reader = OrderedReader(self._adapter)

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        elif getattr(self._adapter, "enqueuer", None):
            self._adapter.enqueuer.stop()  # Keras leaves it running when a loop ends early.

    def _iterator(self) -> Iterator[Any]:
        arrays, reader = self._arrays, self._reader
        if reader:
            return _Pass(self._batch_order, lambda order, first: reader.in_order(order[first:]))
        if arrays:
            shuffle = arrays.shuffle
            if shuffle and self._progress.shuffle_seed is not None:
                return _Pass(lambda: self._seeded_rows(arrays), arrays.in_order)
            is_quicker = arrays.has_small_batches and shuffle != "batch"
            if is_quicker or self._engine.has_peers:
                return _Pass(arrays.keras_order, arrays.in_order)
        return iter(self._dataset)

    def _seeded_order(self, count: int) -> np.ndarray:
        progress = self._progress
        generator = np.random.default_rng([progress.shuffle_seed or 0, progress.epoch])
        return generator.permutation(count)

    def _seeded_rows(self, arrays: Arrays) -> np.ndarray:
        order = self._seeded_order(arrays.rows)
        if arrays.shuffle == "batch":  # Rows stay in their batches.
            return order[np.argsort(order // arrays.batch_size, kind="stable")]
        return order

    def _batch_order(self) -> Any:
        order = list(range(self._adapter.num_batches))
        if not self._adapter.shuffle:
            return order
        if self._progress.shuffle_seed is not None:
            return self._seeded_order(len(order))
        # Keras's order, but from a copy of its generator, which reading a batch cannot advance.
        if self._shuffler is None:
            self._shuffler = random.Random()
            self._shuffler.setstate(random.getstate())
        random.shuffle(order.copy())
        self._shuffler.shuffle(order)
        return order


class _Pass:
    """One pass in an order that is drawn on first use: Keras asks for it an epoch early."""

    def __init__(self, draw: Callable[[], Any], read: Callable[[Any, int], Iterator[Any]]) -> None:
        self._order = functools.cache(draw)
        self._read = read
        self._first = 0
        self._batches: Iterator[Any] | None = None

    def skip(self, count: int) -> None:
        self._order()
        self._first += count

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._read(self._order(), self._first)
            if isinstance(self._batches, tf.data.Iterator):
                weakref.finalize(self, release_in_background, [self._batches]).atexit = False
                self._batches = weakref.proxy(self._batches)
        return next(self._batches)


def _shards_itself(dataset: Any) -> bool:
    return (
        isinstance(dataset, tf.data.Dataset)
        and dataset.options().experimental_distribute.auto_shard_policy in _OWN_SHARDING
    )
