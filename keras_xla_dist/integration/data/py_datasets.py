"""Reads a `PyDataset` in a given order, with its own threads or processes."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_xla_dist.integration.keras_private import keras_private


class OrderedReader:
    """Takes over the reading from Keras's adapter, which still tells the dataset of epochs."""

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter
        self._pool: Any = None
        adapter.get_tf_dataset()  # It finds the batches' signature.
        adapter.enqueuer = None

    def in_order(self, order: Sequence[int]) -> Iterator[Any]:
        self.close()
        if not len(order):
            return iter(())
        # A new pool, because Keras's carries batches that it read ahead into its next pass.
        adapter = keras_private.data_adapter(
            _Reordered(self._adapter.py_dataset, order), class_weight=self._adapter.class_weight
        )
        keras_private.batch_signature.set(adapter, keras_private.batch_signature.of(self._adapter))
        self._pool = adapter.enqueuer
        return iter(adapter.get_tf_dataset())

    def close(self) -> None:
        if self._pool is not None:
            self._pool.stop()


class _Reordered(keras.utils.PyDataset):
    def __init__(self, dataset: keras.utils.PyDataset, order: Sequence[int]) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self._dataset = dataset
        self._order = order

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[int(self._order[index])]
