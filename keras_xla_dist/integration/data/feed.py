"""Reads one pass over the data, in step with the other workers.

Before each step, the workers exchange the row counts, shapes and checksums of their next batches.
So they notice batches that differ, and a worker that has run out of data idles until all have.
"""

import dataclasses
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.integration.data import batches, prefetch
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.data.reconciler import CODES, BatchReconciler, Origin
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.workers import agreement

_UNKNOWN_ORIGIN = Origin()


class Feed:
    """Iterates over the `Batch`es of a pass. With several workers, it ends when all have run out.

    Args:
        source: Yields global batches or, if `is_sharded`, distributed ones. It may have a `skip`
            method.
        weigh: Gives each shard its sample weights.
        origin: Describes where global batches come from. With None, the workers do not compare
            their values.
        note: Is called with each batch that the feed yields.
    """

    def __init__(
        self,
        engine: Engine,
        source: Iterator[Any],
        is_sharded: bool = False,
        weigh: Callable[..., Any] | None = None,
        origin: Origin | None = _UNKNOWN_ORIGIN,
        note: Callable[[Batch], None] | None = None,
    ) -> None:
        self._engine = engine
        self._weigh = weigh
        self._note = note
        self._has_begun = False
        self._peeked: list[Batch] = []
        self._last: Batch | None = None
        self._to_skip = self._skipped = 0
        self._skip_unread = getattr(source, "skip", None)
        self._element_spec = getattr(source, "element_spec", None)
        if isinstance(source, tf.data.Iterator | tf.distribute.DistributedIterator):
            weakref.finalize(self, release_in_background, [source]).atexit = False
            source = weakref.proxy(source)
        self._batches = _read(source, engine.replicas, is_sharded)
        # Steps that share a call are stacked on the host.
        has_single_steps = engine.model.steps_per_execution == 1 and not engine.auto_steps
        if engine.replicas.have_own_memory and has_single_steps:
            self._batches = prefetch.prefetched(self._batches, engine.replicas)
        self._reconciler = None
        if engine.has_peers and origin:
            self._batches = self._reconciler = BatchReconciler(engine, self._batches, origin)

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Batch:
        if self.peek() is None:
            raise StopIteration
        if self._note:
            self._note(self._peeked[0])
        return self._peeked.pop()

    def peek(self) -> Batch | None:
        """Returns the next batch without consuming it, or None at the end of the pass."""
        while self._to_skip:
            self._to_skip -= 1
            self._fetch()
            self._peeked.clear()
        self._fetch()
        return self._peeked[0] if self._peeked else None

    def begin(self) -> None:
        """Makes a dataset draw its order, which some stages do only when a batch is first read."""
        if not self._has_begun and not self._skip_unread:
            self._fetch()

    def skip(self, count: int, length: int | None = None) -> bool:
        """Skips the first `count` batches. They are read only if a later batch requires that.

        Returns False if no batch was left to skip, as far as the source or the pass's `length`
        shows.
        """
        if self._skip_unread:
            return self._skip_unread(count)
        self._to_skip += count
        self._skipped += count
        return length is None or self._skipped - count < length

    def _fetch(self) -> None:
        if self._peeked:
            return
        self._has_begun = True
        if self._engine.has_peers:
            self.announce_next([])
            return
        # A distributed dataset makes up empty shards. An empty global batch is the user's.
        batch = next((b for b in self._batches if b.is_global or any(b.rows)), None)
        if batch is not None:
            self._peeked = [self._weighed(batch)]

    def announce_next(self, flags: Sequence[bool]) -> list[bool]:
        """Tells the other workers the rows, shapes and checksums of this worker's next batch.

        Returns, for each of `flags`, whether any worker has set it. Sending the flags along saves a
        separate message.
        """
        batch, replicas = next(self._batches, None), self._engine.replicas
        local_count = len(replicas.devices)
        rows, total, shape_code, codes = [0] * local_count, -1, -1, [0] * CODES
        if batch is not None:
            first = replicas.first_id if batch.is_global else 0
            rows = list(batch.rows[first : first + local_count])
            total = sum(batch.rows) if batch.is_global else -1
            inner_shapes = sorted({str([leaf[2][1:] for leaf in part]) for part in batch.shapes})
            shape_code = zlib.crc32(str(inner_shapes).encode()) * 2 + bool(batch.uneven_axes)
            if self._reconciler and batch.is_global:
                codes = self._reconciler.codes(batch)
        message = [*flags, total, *codes, shape_code, *rows]
        table = self._engine.team.gather_integers(message, "batch")
        all_flags, totals, all_codes, table = np.split(table, np.cumsum([len(flags), 1, CODES]), 1)
        answers = [bool(column.any()) for column in all_flags.T]
        has_one_size = bool((totals == total).all())
        if self._reconciler and batch is not None and totals.min() >= 0:
            has_one_shape = has_one_size and bool((table[:, 0] == shape_code).all())
            settled = self._reconciler.settle(batch, all_codes, has_one_shape)
            if settled is not batch:
                batch, table = settled, np.reshape(settled.rows, (len(table), local_count))
                rows = table[replicas.worker_index].tolist()
                table = np.insert(table, 0, 0, axis=1)
        elif not has_one_size:
            agreement.require_same_rows(self._engine, None if batch is None else sum(batch.rows))
        if table[:, 1:].any():
            self._peeked = [self._weighed(self._agreed(batch, rows, table))]
        elif batch is not None and batch.is_global:
            self._peeked = [batch]
        elif (table[:, 0] >= 0).any():
            self.announce_next([])
        return answers

    def _weighed(self, batch: Batch) -> Batch:
        if self._weigh is None:
            return batch
        with tf.device("CPU:0"):
            parts = tuple(self._weigh(*part) for part in batch.parts)
        # The weights are the last leaf, and have the leading axes of the labels before them.
        leaves = batches.leaves(parts[0])
        last, rank = len(leaves) - 1, leaves[-1].shape.rank
        uneven = {(last, axis) for i, axis in batch.uneven_axes if i == last - 1 and axis < rank}
        uneven_axes = batch.uneven_axes | uneven
        return dataclasses.replace(batch, parts=parts, placed=(), uneven_axes=uneven_axes)

    def _agreed(self, batch: Batch | None, rows: list[int], table: np.ndarray) -> Batch:
        """Returns this worker's batch for a step, given what all workers have announced."""
        all_rows = tuple(table[:, 1:].ravel().tolist())
        if batch is None or not (batch.is_global or any(rows)):
            batch = dataclasses.replace(self._last or batch or self._blank(), placed=())
        self._last = batch
        shape_codes = set(table[table[:, 1:].any(axis=1), 0])
        is_uneven = len(shape_codes) > 1 or any(code % 2 for code in shape_codes)
        uneven_axes = self._unknown_axes(batch) if is_uneven else frozenset()
        starts = tuple(start * bool(count) for start, count in zip(batch.starts, rows, strict=True))
        if not batch.is_global and not any(rows):
            parts = tuple(batches.take_rows(part, 0, 1) for part in batch.parts)
            batch = dataclasses.replace(batch, parts=parts)
        are_busy = np.asarray(table[:, 1:].any(axis=1))
        if not batch.is_global and not are_busy.all():
            batch = self._with_common_filler(batch, are_busy)
        return dataclasses.replace(batch, rows=all_rows, starts=starts, uneven_axes=uneven_axes)

    def _with_common_filler(self, batch: Batch, are_busy: np.ndarray) -> Batch:
        """Gives idle workers a busy worker's row as filler, since theirs may differ in length."""
        row = batches.take_rows(batch.parts[0], 0, 1)
        leaves, team = batches.leaves(row), self._engine.team
        places = sorted(
            {i for i, _ in self._unknown_axes(batch) if isinstance(leaves[i], tf.Tensor)}
        )
        if not places:
            return batch
        lent = team.gather_tensors([leaves[i] for i in places], "filler")[int(are_busy.argmax())]
        if are_busy[team.index]:
            return batch
        for place, leaf in zip(places, lent, strict=True):
            leaves[place] = leaf
        parts = (batches.with_leaves(row, leaves),) * len(batch.parts)
        return dataclasses.replace(batch, parts=parts)

    def _specs(self) -> Any:
        def one_replica(spec: Any) -> Any:
            if isinstance(spec, tf.OptionalSpec):
                return None
            return tf_private.replica_specs.of(spec, [spec])[0]

        specs = self._element_spec
        return None if specs is None else tf.nest.map_structure(one_replica, specs)

    def _blank(self) -> Batch:
        row = batches.one_blank_row(self._specs())
        return batches.batch_of_shards([row] * len(self._engine.replicas.devices))

    def _unknown_axes(self, batch: Batch) -> frozenset[tuple[int, int]]:
        specs = self._specs()
        return frozenset(
            (index, axis)
            for index, leaf in enumerate(batches.leaves(batch.parts[0] if specs is None else specs))
            for axis, size in enumerate(leaf.shape)
            if axis and (size is None or specs is None)
        )


def _read(source: Iterator[Any], replicas: Replicas, is_sharded: bool) -> Iterator[Batch]:
    while True:
        try:
            data = next(source)
        except (StopIteration, tf.errors.OutOfRangeError):
            return
        if is_sharded:
            own = range(len(replicas.devices))
            yield batches.batch_of_shards([tf_private.select_replica(i, data) for i in own])
        else:
            yield batches.make_batch(data, replicas)


def release_in_background(holder: list[Any]) -> None:
    """Frees a `tf.data` iterator in a thread, since waiting for its autotuner can take seconds."""
    threading.Thread(target=holder.clear).start()
