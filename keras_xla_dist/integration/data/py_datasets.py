"""Reads a `keras.utils.PyDataset`, with the dataset's own threads or processes.

When other workers or a resumed run must repeat the order, this module chooses the order of the
batches and reads them by index.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data import checksums
from keras_xla_dist.integration.data.batches import make_batch
from keras_xla_dist.integration.data.progress import Progress
from keras_xla_dist.integration.data.reconciler import Origin
from keras_xla_dist.integration.data.reshuffles import Reshuffles, generator_states
from keras_xla_dist.integration.data.sources import IndexedPass, Source
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private


class PyDatasetSource(Source):
    """Reads a `PyDataset`. Keras's adapter calls its epoch hooks, even if it does not read it."""

    may_change_length = True

    def __init__(self, engine: Engine, adapter: Any, progress: Progress) -> None:
        super().__init__(engine, adapter, progress)
        self._reshuffles = Reshuffles(adapter, progress, engine.has_peers)
        self._cleanup = contextlib.ExitStack()
        self._pool = adapter.enqueuer
        self._reads_by_index = False
        before = generator_states(adapter.py_dataset)
        self._dataset = adapter.get_tf_dataset()  # This reads a few batches for their signature.
        after = generator_states(adapter.py_dataset)
        self._drawn_from = {name for name in before if before[name] != after[name]}

    @property
    def origin(self) -> Origin:
        return Origin(lambda: bool(self._drawn_from) or None, self._reads_differ)

    @property
    def has_memory(self) -> bool:
        if self._adapter.py_dataset.use_multiprocessing:
            return False
        has_seed = tf_private.global_seed() is not None
        return "own" in self._drawn_from or (has_seed and bool(self._drawn_from))

    def open(self, trains: bool) -> None:
        self._reshuffles.watch(self._cleanup, trains)

    def begin_epoch(self) -> None:
        self._reshuffles.catch_up()
        if self._needs_order and not self._reads_by_index and self.length is not None:
            self._reads_by_index = True
            self._pool = self._adapter.enqueuer = None

    def close(self) -> None:
        self._cleanup.close()
        self._stop_reading()  # Keras leaves its own pool running when a loop ends early.

    def _iterator(self) -> Iterator[Any]:
        if self._reads_by_index:
            return IndexedPass(self._order, lambda order, first: self._read(order[first:]), len)
        return super()._iterator()

    def _order(self) -> Any:
        order = list(range(self._adapter.num_batches))
        if not self._adapter.shuffle:
            return order
        if self.progress.shuffle_seed is not None:
            return self._seeded_order(len(order))
        with self._reshuffles.own_generators():
            random.shuffle(order)  # As Keras does.
        return order

    def _read(self, order: Sequence[int]) -> Iterator[Any]:
        self._stop_reading()
        if not len(order):
            return iter(())
        # A new pool, because Keras's carries batches that it read ahead into its next pass.
        own = self._adapter
        adapter = type(own)(_Reordered(own.py_dataset, order), class_weight=own.class_weight)
        keras_private.batch_signature.set(adapter, keras_private.batch_signature.of(own))
        self._pool = adapter.enqueuer
        return iter(adapter.get_tf_dataset())

    def _stop_reading(self) -> None:
        if self._pool is not None:
            self._pool.stop()

    def _first_batch(self) -> Any:
        return keras_private.standardize_batch.of(self._adapter)(self._adapter.py_dataset[0])

    def _reads_differ(self) -> bool:
        reads = (make_batch(self._first_batch(), self._engine.replicas) for _ in range(4))
        return len({checksums.checksum(checksums.samples(batch)) for batch in reads}) > 1


class _Reordered(keras.utils.PyDataset):
    def __init__(self, dataset: keras.utils.PyDataset, order: Sequence[int]) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self._dataset = dataset
        self._order = order

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[int(self._order[index])]
