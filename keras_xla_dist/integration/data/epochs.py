"""Makes Keras's loops read their batches from a `Feed`.

Keras's epoch iterator still counts steps and epochs, but its class is replaced by a subclass that
reads from a `Source`. That subclass also fast-forwards the data when `fit` resumes from a backup.
"""

import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.integration.auto_steps import AutoSteps
from keras_xla_dist.integration.data import checksums
from keras_xla_dist.integration.data.arrays import ArraySource
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.data.datasets import DatasetSource
from keras_xla_dist.integration.data.feed import Feed
from keras_xla_dist.integration.data.progress import CHECKED_BATCHES, Progress, iterations_of
from keras_xla_dist.integration.data.py_datasets import PyDatasetSource
from keras_xla_dist.integration.data.sources import Source, new_shuffle_seed
from keras_xla_dist.integration.data.task_rows import TaskRows, TaskSource
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.workers import agreement

# One item of Keras's loops: the first step's index, the last step's (after Keras 3.10), and an
# iterator of batches.
Turn = tuple[Any, ...]
_MANY_BATCHES = 10_000  # Reading this many may look like a hang, so `fit` warns.


def take_over(
    epochs: Any,
    engine: Engine,
    arguments: dict[str, Any],
    progress: Progress | None,
    predicts: bool,
) -> Source:
    """Initialises one of Keras's epoch iterators so that it yields from a `Feed`.

    Args:
        progress: The progress of `fit` if this is its training data, and otherwise None.
    """
    arguments = {name: value for name, value in arguments.items() if name != "distribute_strategy"}
    is_distributed = isinstance(arguments["x"], tf.distribute.DistributedDataset)
    class_weight = arguments.pop("class_weight", None) if is_distributed else None
    rows = TaskRows.behind(arguments["x"])
    shuffle = arguments.pop("shuffle", False) if rows else None  # Keras would ignore it, and warn.
    # Skip the TensorFlow subclass's constructor, whose pipeline would copy all arrays.
    super(keras_private.EpochIterator, epochs).__init__(**arguments)
    epochs.__class__ = _epochs_class()
    common = engine, epochs.data_adapter, progress or Progress()
    if rows:
        source: Source = TaskSource(*common, rows, shuffle)
    elif is_distributed or isinstance(arguments["x"], tf.data.Dataset):
        source = DatasetSource(*common, class_weight, predicts)
    elif isinstance(epochs.data_adapter, keras_private.ArrayDataAdapter):
        source = ArraySource(*common)
    elif isinstance(arguments["x"], keras.utils.PyDataset):
        source = PyDatasetSource(*common)
    else:
        source = Source(*common)
    if engine.has_peers:
        agreement.require_same_data(engine, epochs, source.is_sharded, predicts)
    epochs.adopt(engine, source, engine.auto_steps if progress else None)
    if progress:
        progress.earlier_iterations = iterations_of(engine.model)
    source.open(trains=progress is not None)
    return source


@functools.cache
def _epochs_class() -> type:
    return type("Epochs", (_Epochs, keras_private.EpochIterator), {})


class _Epochs:
    """Keeps Keras's count of steps and epochs, but reads undistributed data from a `Source`."""

    steps_per_epoch: int | None
    num_batches: int | None
    catch_stop_iteration: Any

    def adopt(self, engine: Engine, source: Source, auto_steps: AutoSteps | None) -> None:
        self._engine = engine
        self._source = source
        self._progress = source.progress
        self._epochs_passed = self._steps_passed = 0  # Skipped to reach a backup's position.
        # A weak reference, so that the data is freed when the call ends.
        catch_up = weakref.WeakMethod(self._pass_over_earlier_epochs)
        self._progress.count_earlier_steps = lambda: catch_up()(must_count=True)  # type: ignore[misc]
        self._auto_steps = auto_steps
        if auto_steps:
            self.steps_per_execution = 1
        self._length = source.length
        if engine.has_peers:
            self._agree_on_length_and_seed()
            source.is_cut_short = 0 < (self.steps_per_epoch or 0) < (self._length or math.inf)
        keras_private.epoch_length.set(self, self._length)

    def peek(self) -> Batch | None:
        """Returns the first batch, without taking it from the epoch."""
        return self._source.peek()

    def reset(self) -> None:
        if self._engine.has_peers and self._source.may_change_length:
            # As in Keras, read it before the dataset's `on_epoch_end`.
            self._length = self._source.length
            agreement.require_same_contents(self._engine, f"{self._length} batches")
        super().reset()  # type: ignore[misc]
        if self._engine.has_peers:
            keras_private.epoch_length.set(self, self._length)

    def _agree_on_length_and_seed(self) -> None:
        length = -1 if self._length is None else self._length
        table = self._engine.team.gather_integers([length, new_shuffle_seed()], "epochs")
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
            progress.must_catch_up, finished = False, progress.steps_done
            self._pass_over_earlier_epochs()
        turns = keras_private.epoch_calls.of(super())()
        if finished:
            turns = self._without_finished(turns, finished)
        return _in_groups(turns, self._auto_steps) if self._auto_steps else turns

    def _pass_over_earlier_epochs(self, must_count: bool = False) -> int:
        """Advances the data to the backup's epoch. With `must_count`, returns the steps skipped."""
        self._source.begin_epoch()
        progress, resumed, steps = self._progress, self._progress.epoch, None
        earlier = range(progress.first_epoch + self._epochs_passed, resumed)
        for epoch in earlier:
            progress.epoch = epoch
            if self.num_batches and self._must_read:
                self._warn_of_long_way((resumed - epoch) * self.num_batches + progress.steps_done)
            # An epoch of unknown length is taken to be as long as the first.
            steps = self._pass_over_epoch(must_count and steps is None) or steps
            self._epochs_passed += 1
            self._steps_passed += steps or 0
        if self._must_read:
            self._warn_of_long_way(progress.steps_done)
        progress.epoch = resumed
        progress.recent.clear()
        return self._steps_passed

    @property
    def _must_read(self) -> bool:
        """Returns whether reaching a later epoch requires reading every batch before it."""
        return self._source.has_memory or (self._length is None and bool(self.steps_per_epoch))

    def _warn_of_long_way(self, count: int) -> None:
        if count >= _MANY_BATCHES:
            self._engine.notices.warn(
                f"To resume where the backup was made, `fit` first reads and drops {count} "
                "batches, because later ones depend on them. To resume faster, pass a "
                "dataset of one epoch, without `repeat()` and `steps_per_epoch`, that shuffles "
                "after `cache()` and keeps no state in Python or in variables.",
                UserWarning,
                "long way",
            )

    def _pass_over_epoch(self, must_count: bool) -> int | None:
        """Skips one epoch of the data, and reads only what the next epoch depends on.

        Returns the epoch's number of steps, or None if that is unknown because it was not read to
        its end.
        """
        reads = self._must_read or (must_count and self._length is None)
        is_cut, steps, size = self._length is None and not reads, 0, self.steps_per_execution
        with warnings.catch_warnings(action="ignore"), self.catch_stop_iteration():
            for turn in keras_private.epoch_calls.of(super())():
                turn[-1].begin()
                if is_cut:
                    raise StopIteration  # The next epoch starts a new pass.
                if not (count := self._skip(turn[-1], size, reads)):
                    raise StopIteration
                steps += count
        if is_cut:
            # Keras mistook the early stop for the data's end.
            keras_private.epoch_length.set(self, None)
            return None
        return steps

    def _without_finished(self, turns: Iterator[Turn], finished: int) -> Iterator[Turn]:
        """Drops the steps of an epoch that a restored backup has already made."""
        size, reads = self.steps_per_execution, self._must_read or self._length is None
        for turn in turns:
            first, feed = turn[0], turn[-1]
            done = min(max(finished - first, 0), size)
            if not done:
                yield turn
                continue
            unchecked = min(max(finished - CHECKED_BATCHES - first, 0), done)
            self._skip(feed, unchecked, reads)
            self._skip(feed, done - unchecked, reads=True)
            if first + done == finished:
                self._require_same_batches(feed)
            if done < size and feed.peek() is not None:
                yield _turn_like(
                    turn, first + done, size - done, itertools.islice(feed, size - done)
                )

    def _skip(self, feed: Feed, count: int, reads: bool) -> int:
        """Skips up to `count` batches, and returns how many there were."""
        if reads:
            return sum(1 for _ in itertools.islice(feed, count))
        steps = self._length and math.ceil(self._length / self._source.batches_in_a_step)
        return sum(feed.skip(1, steps) for _ in range(count))

    def _require_same_batches(self, feed: Feed) -> None:
        """Raises unless the batches just dropped are those that the backup had trained on."""
        progress, team = self._progress, self._engine.team
        expected, progress.expected_checksums = progress.expected_checksums, None
        if not expected or progress.steps_done >= (self.num_batches or math.inf):
            return
        following = feed.peek()
        if following is None:
            return
        matches = [a == b for a, b in zip(expected, progress.recent_checksums(), strict=False)]
        is_same = bool(matches) and all(matches)
        if not is_same and self._source.origin.draws() is not False:
            columns = zip(*progress.recent, checksums.samples(following), strict=False)
            for *done, next_one in itertools.compress(columns, matches):
                # The next batch proves no match. It only shows that this tensor varies.
                history = [(checksums.checksum([next_one]), 0.0), *map(checksums.evidence, done)]
                is_same |= checksums.identifies_rows(history, min(len(history), 3))
        if team.any([team.is_chief and not is_same], "resumed data")[0]:
            raise RuntimeError(
                f"The backup was made after step {progress.steps_done} of epoch "
                f"{progress.epoch + 1}, but the data now gives other batches up to there, so the "
                "rest of that epoch would repeat some rows and miss others. Nothing was trained, "
                "and the backup is as it was. Restart with the data and the seeds of the stopped "
                'run. If that run shuffled without a seed, set "steps_done" to 0 in the backup\'s '
                "training_metadata.json, which keeps the weights and runs that epoch from its "
                "start, and give the shuffle a seed."
            )


def _turn_like(example: Turn, first: int, count: int, source: Iterator[Batch]) -> Turn:
    return (first, first + count - 1, source) if len(example) == 3 else (first, source)


def _in_groups(turns: Iterator[Turn], auto_steps: AutoSteps) -> Iterator[Turn]:
    """Groups single-step turns into turns of `auto_steps.steps_per_call` steps."""
    group: list[Batch] = []
    first, last_turn = 0, None
    for turn in turns:
        batch = next(turn[-1], None)
        if batch is None:
            last_turn = turn  # Keras learns an epoch's length from a turn that finds no batch.
            break
        group.append(batch)
        if len(group) >= auto_steps.steps_per_call:
            yield _turn_like(turn, first, len(group), iter(group))
            first, group = first + len(group), []
    if group:
        yield _turn_like(turn, first, len(group), iter(group))
    if last_turn:
        yield last_turn
