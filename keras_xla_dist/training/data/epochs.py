"""Has Keras's loops take their epochs from a `Feed`."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.training import agreement
from keras_xla_dist.training.data.batches import Batch
from keras_xla_dist.training.data.feed import Feed
from keras_xla_dist.training.data.progress import Progress
from keras_xla_dist.training.data.sources import Source
from keras_xla_dist.training.engine import Engine
from keras_xla_dist.training.keras_private import keras_private
from keras_xla_dist.training.pace import Pace

# What Keras's loops iterate over: the first step, the last (after Keras 3.10), and the batches.
Turn = tuple[Any, ...]
_MANY_BATCHES = 10_000  # Reading fewer does not look like a hang.


def take_over(
    epochs: Any,
    engine: Engine,
    arguments: dict[str, Any],
    progress: Progress | None,
    predicts: bool,
) -> Source:
    """Initialises one of Keras's epoch iterators so that it yields from a `Feed`.

    Args:
        progress: That of `fit`, if these are its training data.
    """
    arguments = {name: value for name, value in arguments.items() if name != "distribute_strategy"}
    is_distributed = isinstance(arguments["x"], tf.distribute.DistributedDataset)
    class_weight = arguments.pop("class_weight", None) if is_distributed else None
    # Not TensorFlow's subclass, whose pipeline starts with a copy of all arrays.
    super(keras_private.EpochIterator, epochs).__init__(**arguments)
    epochs.__class__ = _epochs_class()
    pace, progress = engine.pace if progress else None, progress or Progress()
    source = Source(engine, epochs.data_adapter, class_weight, progress)
    if engine.has_peers:
        agreement.require_same_data(engine, epochs, source.is_sharded, predicts)
    epochs.adopt(engine, source, progress, pace)
    return source


@functools.cache
def _epochs_class() -> type:
    return type("Epochs", (_Epochs, keras_private.EpochIterator), {})


class _Epochs:
    """Keras's bookkeeping of steps and epochs, over undistributed data."""

    steps_per_epoch: int | None
    catch_stop_iteration: Any

    def adopt(self, engine: Engine, source: Source, progress: Progress, pace: Pace | None) -> None:
        self._engine = engine
        self._source = source
        self._progress = progress
        self._pace = pace
        if pace:
            self.steps_per_execution = 1
        self._length = source.length
        if engine.has_peers:
            self._agree_on_length_and_seed()
        keras_private.epoch_length.set(self, self._length)

    def peek(self) -> Batch | None:
        """Returns the first batch, without taking it from the epoch."""
        return self._source.peek()

    def reset(self) -> None:
        super().reset()  # type: ignore[misc]
        if self._engine.has_peers:
            keras_private.epoch_length.set(self, self._length)

    def _agree_on_length_and_seed(self) -> None:
        seed = np.random.SeedSequence(tf_private.global_seed()).generate_state(1)[0]
        length = -1 if self._length is None else self._length
        table = self._engine.team.gather_integers([length, int(seed)], "epochs")
        self._length = None if table[:, 0].min() < 0 else int(table[:, 0].max())
        self._progress.shuffle_seed = int(table[0, 1])

    @keras_private.new_pass.overriding
    def _start_pass(self) -> Feed:
        return self._source.start_pass()

    @keras_private.epoch_calls.overriding
    def _turns(self) -> Iterator[Turn]:
        self._source.begin_epoch()
        progress, finished = self._progress, 0
        if progress.must_catch_up:
            progress.must_catch_up, resumed, finished = False, progress.epoch, progress.steps_done
            earlier = range(progress.first_epoch, resumed)
            if self._length is None and self.steps_per_epoch:
                self._warn_of_long_way(len(earlier) * self.steps_per_epoch + finished)
            for epoch in earlier:
                progress.epoch = epoch
                self._pass_over_epoch()
            progress.epoch = resumed
        turns = keras_private.epoch_calls.of(super())()
        if finished:
            turns = self._without_finished(turns, finished)
        return _in_paced_groups(turns, self._pace) if self._pace else turns

    def _warn_of_long_way(self, count: int) -> None:
        if count >= _MANY_BATCHES:
            self._engine.notices.warn(
                f"To resume where the backup was made, `fit` first reads and drops {count} "
                "batches, because the data has no known length. To spare most of that, pass a "
                "dataset of one epoch, without `repeat()` and `steps_per_epoch`.",
                UserWarning,
            )

    def _pass_over_epoch(self) -> None:
        """Leaves the data as an epoch would, and reads only what the next one depends on."""
        with warnings.catch_warnings(action="ignore"), self.catch_stop_iteration():
            for turn in keras_private.epoch_calls.of(super())():
                if self._length is None and not self.steps_per_epoch:
                    raise StopIteration  # The next epoch starts a new pass.
                if not self._skip(turn[-1], self.steps_per_execution):
                    raise StopIteration
        if self._length is None and not self.steps_per_epoch:
            keras_private.epoch_length.set(self, None)  # Keras took the cut for the end.

    def _without_finished(self, turns: Iterator[Turn], finished: int) -> Iterator[Turn]:
        """Drops the steps of an epoch that a restored backup has already made."""
        size = self.steps_per_execution
        for turn in turns:
            first, feed = turn[0], turn[-1]
            done = min(max(finished - first, 0), size)
            if not done:
                yield turn
                continue
            self._skip(feed, done)
            if done < size and feed.peek() is not None:
                yield _turn_like(
                    turn, first + done, size - done, itertools.islice(feed, size - done)
                )

    def _skip(self, feed: Feed, count: int) -> bool:
        """Returns whether there was a batch to skip."""
        if self._length is None:
            return bool(list(itertools.islice(feed, count)))
        feed.skip(count)
        return True


def _turn_like(example: Turn, first: int, count: int, source: Iterator[Batch]) -> Turn:
    return (first, first + count - 1, source) if len(example) == 3 else (first, source)


def _in_paced_groups(turns: Iterator[Turn], pace: Pace) -> Iterator[Turn]:
    """Joins turns of one step each."""
    group: list[Batch] = []
    first, last_turn = 0, None
    for turn in turns:
        batch = next(turn[-1], None)
        if batch is None:
            last_turn = turn  # Keras learns an epoch's length from a turn that finds no batch.
            break
        group.append(batch)
        if len(group) >= pace.steps_per_call:
            yield _turn_like(turn, first, len(group), iter(group))
            first, group = first + len(group), []
    if group:
        yield _turn_like(turn, first, len(group), iter(group))
    if last_turn:
        yield last_turn
