"""Pads a short batch to a shape that is already compiled, to avoid another compilation.

The padding rows are copies of a real row, and the step masks them out. A size that keeps being
mostly padding is compiled after all.
"""

import dataclasses
from collections.abc import Hashable

from keras_xla_dist.core.config import ENOUGH_ROWS
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.run.driver import Driver
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Axes, Batch

# A length's full batch and its short one count as one shape.
_SIZES_OF_A_LENGTH = 2
# After this many steps in a row that were mostly padding, their size gets a shape of its own.
_MOST_WASTEFUL_STEPS = 16


class ShortBatches:
    """Remembers the compiled batch sizes of one kind of step, and pads smaller batches to them."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        # For each set of lengths, the hidden axes and replicas' rows that it was admitted with.
        self._sizes: dict[Hashable, dict[tuple[Axes, tuple[int, ...]], Driver]] = {}
        self._wasteful_steps = 0

    def add(self, batch: Batch, hidden: Axes, driver: Driver) -> None:
        self._sizes.setdefault(batch.lengths, {})[hidden, batch.rows] = driver

    def driver(self, padded: Batch) -> Driver:
        return self._sizes[padded.lengths][padded.undeclared, padded.padded_to]

    def counted_as(self, batch: Batch) -> Hashable:
        """Returns the key under which `batch` counts towards `Options.max_shapes`."""
        sizes = {rows for _, rows in self._sizes.get(batch.lengths, {})}
        is_free = batch.rows in sizes or len(sizes) < _SIZES_OF_A_LENGTH
        return batch.lengths if is_free else (batch.lengths, batch.rows)

    def as_it_is(self, batch: Batch) -> Batch:
        """Returns `batch` unpadded, and resets the count of steps that were mostly padding."""
        self._wasteful_steps = 0
        return batch

    def padded(self, batch: Batch, hidden: Axes) -> Batch:
        """Returns `best_fit` for a real step, or `batch` if none fits or it stays wasteful."""
        fitted = self.best_fit(batch, hidden)
        is_wasteful = fitted is not None and sum(fitted.held) >= 2 * sum(batch.rows)
        self._wasteful_steps = self._wasteful_steps + 1 if is_wasteful else 0
        return batch if fitted is None or self._wasteful_steps > _MOST_WASTEFUL_STEPS else fitted

    def best_fit(self, batch: Batch, hidden: Axes) -> Batch | None:
        """Returns `batch` padded to the smallest compiled shape that holds it, or None."""
        rows, each, replicas = batch.rows, len(batch.starts), self._replicas
        workers = (rows[first : first + each] for first in range(0, len(rows), each))
        has_rows_to_copy = batch.is_global or all(map(any, workers))
        roomy = {
            held: driver.program.trace
            for (axes, held), driver in self._sizes.get(batch.lengths, {}).items()
            if axes == hidden
            and driver.program.trace.pads_rows
            and all(map(int.__le__, rows, held))
        }
        if not roomy or not has_rows_to_copy:
            return None
        trace = roomy[held := min(roomy, key=sum)]
        chose_own_rows = trace.norm and not trace.norm.is_global
        if chose_own_rows and trace.config.options.batch_norm == "auto" and min(rows) < ENOUGH_ROWS:
            # Such a batch is normalised as a whole, which one replica does if it has all the rows.
            if sum(rows) > held[0] or (not batch.is_global and replicas.worker_count > 1):
                return None
            batch = batches.on_first_replica(batch, replicas)
        return batches.padded(
            dataclasses.replace(batch, undeclared=hidden), held, replicas.first_id
        )
