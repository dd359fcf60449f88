"""Chooses how the user's data is read, and in what order."""

import contextlib
import functools
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data import checksums
from keras_xla_dist.integration.data.arrays import Arrays
from keras_xla_dist.integration.data.batches import Batch, make_batch
from keras_xla_dist.integration.data.datasets import Datasets
from keras_xla_dist.integration.data.feed import Feed, release_in_background
from keras_xla_dist.integration.data.progress import Progress
from keras_xla_dist.integration.data.py_datasets import OrderedReader
from keras_xla_dist.integration.data.referee import Origin
from keras_xla_dist.integration.data.reshuffles import Reshuffles, generator_states
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private


class Source:
    """The data of one of Keras's adapters, as a `Feed` for each pass over it.

    Arrays and a finite `PyDataset` are read by index where the order must be known: to other
    workers, or to a run that resumes this one.

    Args:
        class_weight: For a distributed dataset, to which Keras cannot add them.
        progress: That of `fit`, if these are its training data.
    """

    def __init__(
        self,
        engine: Engine,
        adapter: Any,
        class_weight: Any,
        progress: Progress | None,
        predicts: bool,
    ) -> None:
        self._engine = engine
        self._adapter = adapter
        self.progress = progress or Progress()
        self._trains = progress is not None
        self._weigh = None if class_weight is None else keras_private.class_weigher(class_weight)
        self._waiting: tuple[int | None, Feed] | None = None  # With the seed of its order.
        self._cleanup = contextlib.ExitStack()
        self._arrays: Arrays | None = None
        self._datasets: Datasets | None = None
        self._reader: OrderedReader | None = None
        self._reshuffles: Reshuffles | None = None
        self._drawn_from: set[str] = set()  # The generators that reading a `PyDataset` advances.
        self.is_py_dataset = hasattr(adapter, "py_dataset")
        self.is_sharded = False
        self.origin = Origin()
        if isinstance(adapter, keras_private.ArrayDataAdapter):
            self._arrays = Arrays(adapter)
            contents = functools.cache(self._arrays.contents)
            self.origin = Origin(lambda: False, lambda: False, contents)
        elif isinstance(adapter, keras_private.TFDatasetAdapter):
            self._datasets = Datasets(engine, self._dataset, predicts)
            self.is_sharded, self.origin = self._datasets.is_sharded, self._datasets.origin
        elif self.is_py_dataset:
            self._reshuffles = Reshuffles(adapter, self.progress, engine.has_peers)
            before = generator_states(adapter.py_dataset)
            self._dataset = adapter.get_tf_dataset()  # It reads a few batches.
            after = generator_states(adapter.py_dataset)
            self._drawn_from = {name for name in before if before[name] != after[name]}
            self.origin = Origin(lambda: bool(self._drawn_from) or None, self._reads_differ)

    @functools.cached_property
    def _dataset(self) -> Any:
        return self._adapter.get_tf_dataset()

    @property
    def length(self) -> int | None:
        """The number of batches in a pass, which a `PyDataset` may change between passes."""
        is_divided_here = self.is_sharded and isinstance(self._dataset, tf.data.Dataset)
        return None if is_divided_here else self._adapter.num_batches

    @property
    def batches_in_a_step(self) -> int:
        """How many of those that `length` counts. A dataset function batches for one replica."""
        is_from_function = self._datasets and self._datasets.is_from_function
        return len(self._engine.replicas.devices) if is_from_function else 1

    @functools.cached_property
    def has_memory(self) -> bool:
        """Whether a batch depends on the reading of those before it, also in earlier passes."""
        if self._datasets:
            return self._datasets.has_memory
        if not self.is_py_dataset:
            return not self._arrays
        if self._adapter.py_dataset.use_multiprocessing:
            return False
        has_seed = tf_private.global_seed() is not None
        return "own" in self._drawn_from or (has_seed and bool(self._drawn_from))

    def open(self) -> None:
        if self._reshuffles:
            self._cleanup.enter_context(self._reshuffles.active(self._trains))

    def peek(self) -> Batch | None:
        """Returns a batch, and leaves all passes as they would have been."""
        if self._arrays or self.is_py_dataset:
            first = self._arrays.first_batch() if self._arrays else self._first_of_py_dataset()
            return Feed(self._engine, iter([first]), origin=None).peek()
        self._waiting = self._seed(), self.start_pass()
        return self._waiting[1].peek()

    def start_pass(self) -> Feed:
        waiting, self._waiting = self._waiting, None
        if waiting and waiting[0] == self._seed():
            return waiting[1]
        iterator, note = self._iterator(), self.progress.note
        return Feed(self._engine, iterator, self.is_sharded, self._weigh, self.origin, note)

    def begin_epoch(self) -> None:
        """Comes before the adapter's own, which would start reading a `PyDataset`."""
        if self._reshuffles:
            self._reshuffles.catch_up()
            if self._needs_order and not self._reader and self.length is not None:
                self._reader = OrderedReader(self._adapter)

    def close(self) -> None:
        self._cleanup.close()
        if self._reader:
            self._reader.close()
        elif getattr(self._adapter, "enqueuer", None):
            self._adapter.enqueuer.stop()  # Keras leaves it running when a loop ends early.

    @property
    def _needs_order(self) -> bool:
        return self.progress.is_backed_up or self._engine.has_peers

    def _seed(self) -> int | None:
        """Returns the seed for a dataset that lacks one, if its order must be known."""
        if not self._needs_order or not self._datasets or not self._datasets.needs_seeds:
            return None
        seed = self.progress.shuffle_seed
        return tf_private.global_seed() if seed is None else seed

    def _iterator(self) -> Iterator[Any]:
        arrays, reader = self._arrays, self._reader
        if self._datasets:
            return iter(self._datasets.next_pass(self._seed()))
        if reader:
            return _Pass(
                self._batch_order, lambda order, first: reader.in_order(order[first:]), len
            )
        if arrays:
            shuffle = arrays.shuffle
            if shuffle and self.progress.shuffle_seed is not None:
                return _Pass(lambda: self._seeded_rows(arrays), arrays.in_order, self._length_of)
            is_quicker = arrays.has_small_batches and shuffle != "batch"
            if is_quicker or self._engine.has_peers:
                return _Pass(arrays.keras_order, arrays.in_order, self._length_of)
        return iter(self._dataset)

    def _length_of(self, order: Any) -> int:
        return self._adapter.num_batches

    def _first_of_py_dataset(self) -> Any:
        return keras_private.standardize_batch.of(self._adapter)(self._adapter.py_dataset[0])

    def _reads_differ(self) -> bool:
        reads = (make_batch(self._first_of_py_dataset(), self._engine.replicas) for _ in range(4))
        return len({checksums.checksum(checksums.samples(batch)) for batch in reads}) > 1

    def _seeded_order(self, count: int) -> np.ndarray:
        progress = self.progress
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
        if self.progress.shuffle_seed is not None:
            return self._seeded_order(len(order))
        assert self._reshuffles
        with self._reshuffles.own_generators():
            random.shuffle(order)  # As Keras does.
        return order


class _Pass:
    """One pass in an order that is drawn on first use: Keras asks for it an epoch early."""

    def __init__(
        self,
        draw: Callable[[], Any],
        read: Callable[[Any, int], Iterator[Any]],
        length_of: Callable[[Any], int],
    ) -> None:
        self._order = functools.cache(draw)
        self._read = read
        self._length_of = length_of
        self._first = 0
        self._batches: Iterator[Any] | None = None

    def skip(self, count: int) -> bool:
        self._first += count
        return self._first - count < self._length_of(self._order())

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._read(self._order(), self._first)
            if isinstance(self._batches, tf.data.Iterator):
                weakref.finalize(self, release_in_background, [self._batches]).atexit = False
                self._batches = weakref.proxy(self._batches)
        return next(self._batches)
