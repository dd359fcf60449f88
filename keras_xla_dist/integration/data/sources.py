"""Defines `Source`, the base class for reading each kind of data that Keras accepts.

A source starts passes over its data. Where it can, it makes their order repeatable for other
workers and for resumed runs.
"""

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
    """Wraps one of Keras's data adapters, and gives a `Feed` for each pass over its data.

    This base class assumes nothing about the data, which suits a generator. Subclasses handle
    arrays, datasets and `PyDataset`s.
    """

    is_sharded = False
    is_cut_short = False  # Whether `steps` may end the reading before a pass does.
    may_change_length = False  # Whether the length may change between passes.
    batches_in_a_step = 1  # How many of the batches that `length` counts make one step.
    _weigh: Callable[..., Any] | None = None

    def __init__(self, engine: Engine, adapter: Any, progress: Progress) -> None:
        self._engine = engine
        self._adapter = adapter
        self.progress = progress
        # A pass that `peek` began, and its seed.
        self._waiting: tuple[int | None, Feed] | None = None

    @property
    def length(self) -> int | None:
        """Returns the number of batches in a pass, or None if it is unknown."""
        return self._adapter.num_batches

    @property
    def origin(self) -> Origin:
        return Origin()

    @property
    def has_memory(self) -> bool:
        """Returns whether a batch depends on reading those before it, even in earlier passes."""
        return True

    def open(self, trains: bool) -> None:
        """Prepares for reading. It is called only once `close` is certain to follow."""

    def begin_epoch(self) -> None:
        """Prepares an epoch, before the adapter's own `on_epoch_begin` may start reading."""

    def close(self) -> None:
        self._waiting = None

    def peek(self) -> Batch | None:
        """Returns the first batch, without changing what any pass yields."""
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
        """Returns whether other workers, or a resumed run, must be able to repeat the order."""
        return self.progress.is_backed_up or self._engine.has_peers

    def _first_batch(self) -> Any:
        """Returns the first batch if it can be read without starting a pass, and else None."""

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
    """Iterates over one pass, in an order that is drawn on first use.

    The order is drawn late because Keras asks for the iterator an epoch early.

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
