"""What all kinds of data have in common: passes, whose order can be made repeatable."""

import dataclasses
import functools
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.data.feed import Feed, release_in_background
from keras_xla_dist.integration.data.progress import Progress
from keras_xla_dist.integration.data.reconciler import Origin
from keras_xla_dist.integration.engine import Engine


class Source:
    """The data of one of Keras's adapters, as a `Feed` for each pass over it.

    This class knows nothing of the data, as for a generator. Subclasses know their own kind.
    """

    is_sharded = False
    is_cut_short = False  # Whether `steps` may end the reading before a pass does.
    may_change_length = False  # Between passes.
    batches_in_a_step = 1  # Of those that `length` counts.
    _weigh: Callable[..., Any] | None = None

    def __init__(self, engine: Engine, adapter: Any, progress: Progress) -> None:
        self._engine = engine
        self._adapter = adapter
        self.progress = progress
        self._waiting: tuple[int | None, Feed] | None = None  # With the seed of its order.

    @property
    def length(self) -> int | None:
        """The number of batches in a pass."""
        return self._adapter.num_batches

    @property
    def origin(self) -> Origin:
        return Origin()

    @property
    def has_memory(self) -> bool:
        """Whether a batch depends on the reading of those before it, also in earlier passes."""
        return True

    def open(self, trains: bool) -> None:
        """Comes when nothing can keep `close` from following."""

    def begin_epoch(self) -> None:
        """Comes before the adapter's own, which may start reading."""

    def close(self) -> None:
        self._waiting = None

    def peek(self) -> Batch | None:
        """Returns a batch, and leaves all passes as they would have been."""
        if (first := self._first_batch()) is not None:
            return Feed(self._engine, iter([first]), origin=None).peek()
        self._waiting = self._seed(), self.start_pass()
        return self._waiting[1].peek()

    def start_pass(self) -> Feed:
        waiting, self._waiting = self._waiting, None
        if waiting and waiting[0] == self._seed():
            return waiting[1]
        iterator, note = self._iterator(), self.progress.note
        origin = dataclasses.replace(self.origin, is_cut_short=self.is_cut_short)
        return Feed(self._engine, iterator, self.is_sharded, self._weigh, origin, note)

    @functools.cached_property
    def _dataset(self) -> Any:
        return self._adapter.get_tf_dataset()

    @property
    def _needs_order(self) -> bool:
        """Whether other workers, or a run that resumes this one, must be able to repeat it."""
        return self.progress.is_backed_up or self._engine.has_peers

    def _first_batch(self) -> Any:
        """Returns None unless a batch can be read without starting a pass."""

    def _seed(self) -> int | None:
        """Returns the seed that a pass takes as soon as it is made."""
        return None

    def _iterator(self) -> Iterator[Any]:
        return iter(self._dataset)

    def _seeded_order(self, count: int) -> np.ndarray:
        """Returns this epoch's permutation, which follows from the seed that workers share."""
        seed = self.progress.shuffle_seed
        seeds = new_shuffle_seed() if seed is None else seed, self.progress.epoch
        return np.random.default_rng(seeds).permutation(count)


def new_shuffle_seed() -> int:
    """Returns a seed for shuffles, which follows from the global seed if there is one."""
    seed = tf_private.global_seed()
    # A program that seeds only Python's generator stays repeatable.
    entropy = random.getrandbits(32) if seed is None else seed
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def within_batches(order: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns the order for `shuffle="batch"`, under which rows stay in their batches."""
    return order[np.argsort(order // batch_size, kind="stable")]


class IndexedPass:
    """One pass in an order that is drawn on first use: Keras asks for it an epoch early.

    Args:
        read: Takes the order, and the number of the first batch to read.
        length_of: Gives the number of batches in an order.
    """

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

    def __iter__(self) -> "IndexedPass":
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._read(self._order(), self._first)
            if isinstance(self._batches, tf.data.Iterator):
                weakref.finalize(self, release_in_background, [self._batches]).atexit = False
                self._batches = weakref.proxy(self._batches)
        return next(self._batches)
