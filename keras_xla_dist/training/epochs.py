"""Has Keras's loops take their epochs from a `Feed`."""

import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.training import arrays
from keras_xla_dist.training.batches import Batch
from keras_xla_dist.training.feed import Feed
from keras_xla_dist.training.keras_private import keras_private
from keras_xla_dist.training.pace import Pace

if TYPE_CHECKING:
    from keras_xla_dist.training.engine import Engine

_OWN_SHARDING = (
    tf.data.experimental.AutoShardPolicy.FILE,
    tf.data.experimental.AutoShardPolicy.OFF,
)
# What Keras's loops iterate over: the first step, the last (after Keras 3.10), and the batches.
Call = tuple[Any, ...]


def take_over(epochs: Any, engine: "Engine", initialize: Any, arguments: dict[str, Any]) -> None:
    """Initialises one of Keras's epoch iterators so that it yields from a `Feed`."""
    epochs.__class__ = _epochs_class()
    initialize(epochs, **{**arguments, "distribute_strategy": tf_private.default_strategy()})
    # Only the training data, not the validation data, comes with class weights.
    epochs.adopt(engine, is_training="class_weight" in arguments)


@functools.cache
def _epochs_class() -> type:
    return type("Epochs", (_Epochs, keras_private.EpochIterator), {})


class _Epochs:
    """Keras's bookkeeping of steps and epochs, over undistributed data."""

    data_adapter: Any
    _distributed_dataset: Any
    _num_batches: int | None

    def adopt(self, engine: "Engine", is_training: bool) -> None:
        self._engine = engine
        self._is_training = is_training
        self._pace = engine.pace if is_training else None
        self._waiting: Feed | None = None
        self._shuffle_seed: int | None = None
        self._agreed_length = self._num_batches
        if self._pace:
            self.steps_per_execution = 1
        if arrays.SmallBatches.suit(self.data_adapter):
            self._distributed_dataset = arrays.SmallBatches(self.data_adapter)
        if engine.replicas.worker_count > 1:
            self._agree_with_workers()

    def peek(self) -> Batch | None:
        """Returns the first batch, without taking it from the epoch."""
        can_start_again = self._agreed_length is not None or hasattr(
            self.data_adapter, "py_dataset"
        )
        if can_start_again:
            self.data_adapter.on_epoch_begin()
            return self._get_iterator().peek()
        self._waiting = self._get_iterator()
        return self._waiting.peek()

    def reset(self) -> None:
        super().reset()  # type: ignore[misc]
        self._num_batches = self._agreed_length

    def _agree_with_workers(self) -> None:
        engine, dataset = self._engine, self._distributed_dataset
        if (
            isinstance(dataset, tf.data.Dataset)
            and dataset.options().experimental_distribute.auto_shard_policy in _OWN_SHARDING
        ):
            dataset = engine.replicas.strategy.experimental_distribute_dataset(dataset)
            self._distributed_dataset, self._num_batches = dataset, None
        seed = tf_private.global_seed()
        seed = np.random.SeedSequence(seed).generate_state(1)[0]
        length = -1 if self._num_batches is None else self._num_batches
        table = engine.team.gather_integers([length, int(seed)], "epochs")
        self._num_batches = None if table[:, 0].min() < 0 else int(table[:, 0].max())
        self._agreed_length = self._num_batches
        adapter = self.data_adapter
        if adapter.num_batches and getattr(adapter, "_shuffle", getattr(adapter, "shuffle", False)):
            self._shuffle_seed = int(table[0, 1])

    def _get_iterator(self) -> Feed:
        if self._waiting is not None:
            feed, self._waiting = self._waiting, None
            return feed
        dataset = self._distributed_dataset
        is_sharded = isinstance(dataset, tf.distribute.DistributedDataset)
        if self._shuffle_seed is None:
            return Feed(self._engine, iter(dataset), is_sharded)
        return Feed(self._engine, self._shuffled(self._shuffle_seed))

    def _shuffled(self, seed: int) -> Iterator[Any]:
        # A generator, because Keras asks for an epoch's iterator before that epoch begins.
        yield from arrays.shuffled_alike(self.data_adapter, [seed, self._engine.epoch])

    def _enumerate_iterator(self) -> Iterator[Call]:
        calls = super()._enumerate_iterator()  # type: ignore[misc]
        if self._is_training and self._engine.steps_to_skip:
            finished, self._engine.steps_to_skip = self._engine.steps_to_skip, 0
            calls = _without_finished(calls, finished, self.steps_per_execution)
        return _in_paced_groups(calls, self._pace) if self._pace else calls


def _call_like(example: Call, first: int, count: int, source: Iterator[Batch]) -> Call:
    return (first, first + count - 1, source) if len(example) == 3 else (first, source)


def _without_finished(calls: Iterator[Call], finished: int, size: int) -> Iterator[Call]:
    """Drops the steps of an epoch that a restored backup has already made."""
    for call in calls:
        first, feed = call[0], call[-1]
        done = min(max(finished - first, 0), size)
        for _ in range(done):
            next(feed, None)
        if done < size:
            yield _call_like(call, first + done, size - done, itertools.islice(feed, size - done))


def _in_paced_groups(calls: Iterator[Call], pace: Pace) -> Iterator[Call]:
    """Joins calls of one step each."""
    group: list[Batch] = []
    first, last_call = 0, None
    for call in calls:
        batch = next(call[-1], None)
        if batch is None:
            last_call = call  # Keras learns an epoch's length from a call that finds no batch.
            break
        group.append(batch)
        if len(group) >= pace.steps_per_call:
            yield _call_like(call, first, len(group), iter(group))
            first, group = first + len(group), []
    if group:
        yield _call_like(call, first, len(group), iter(group))
    if last_call:
        yield last_call
