"""Ensures that all workers take their rows from the same global batch.

The workers compare checksums of each batch. If the batches differ only by a random augmentation,
each worker keeps its own. If the rows come in different orders, the chief (rank 0) sends its batch
to the others. If the workers have different data altogether, all raise an error.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph.structures import flat_tensors, replace_tensors, spec_like
from keras_xla_dist.integration.data import batches, checksums
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.data.row_summary import RowSummary
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.workers import agreement

CODES = 16  # The number of checksums sent for a batch. Further tensors share them.
_HISTORY = 8
_BATCHES_AHEAD, _BYTES_AHEAD = 256, 2**26
# How far the other workers read in search of the chief's rows, and how many they must find.
_BATCHES_SEARCHED, _ROWS_SEARCHED, _ROWS_TO_FIND = 4096, 2**20, 8
_BATCHES_IN_A_ROUND = 32  # The batches that the search reads between two messages.


@dataclasses.dataclass(frozen=True)
class Origin:
    """Describes where batches come from. It is consulted only once the workers' batches differ."""

    # Whether reading changes rows at random, if that is known.
    draws: Callable[[], bool | None] = lambda: None
    # Like `draws`, but called after a pass has ended, so it may find out by reading the data.
    proves_to_draw: Callable[[], bool | None] = lambda: None
    # A value that is equal for the same rows in any order, as far as that shows without reading.
    contents: Callable[[], Any] = lambda: None
    # Whether equal `contents` prove that the workers have the same rows.
    shows_all_rows: bool = False
    # Whether a limit on steps may stop the reading before the end of the pass, if it has one.
    is_cut_short: bool = False


class BatchReconciler:
    """Iterates over this worker's batches, and substitutes the chief's where they differ.

    Substituting is correct only if all workers have the same rows. So from the first difference on,
    each worker keeps a `RowSummary` of its own rows, and all raise if the summaries disagree.
    """

    def __init__(self, engine: Engine, own: Iterator[Batch], origin: Origin) -> None:
        self._engine = engine
        self._own = own
        self._origin = origin
        self._ahead: collections.deque[Batch] = collections.deque()
        self._samples: list[Any] = []
        self._has_differed = False
        self._summary: RowSummary | None = None
        self._next_audit = 0  # In batches read since the first difference.
        # The recent evidence for each checksum on which the workers have always agreed.
        self._histories: dict[int, collections.deque[tuple[int, float]]] = {
            index: collections.deque(maxlen=_HISTORY) for index in range(CODES)
        }

    def __iter__(self) -> "BatchReconciler":
        return self

    def __next__(self) -> Batch:
        return self._ahead.popleft() if self._ahead else next(self._own)

    def codes(self, batch: Batch) -> list[int]:
        """Returns the checksums to send for `batch`, and keeps its samples for `settle`."""
        self._samples = checksums.samples(batch)
        return [checksums.checksum(self._samples[index::CODES]) for index in range(CODES)]

    def settle(self, batch: Batch, codes: np.ndarray, has_one_shape: bool) -> Batch:
        """Returns the batch to use, given the `codes` that each worker sent for its own batch."""
        agreed = (codes == codes[0]).all(axis=0)
        if has_one_shape and agreed.all():
            return batch
        is_first, self._has_differed = not self._has_differed, True
        if is_first:
            agreement.require_same_contents(self._engine, self._origin.contents())
            self._summary = None if self._origin.shows_all_rows else RowSummary()
            if self._engine.team.any([self._origin.draws() is False], "data")[0]:
                self._histories.clear()
        if self._has_same_rows(agreed) and has_one_shape:
            self._summary = None
            return batch
        chiefs = self._chiefs(batch)
        if self._summary and is_first:
            self._begin_summary(self._summary, batch, chiefs)
        elif self._summary:
            self._extend_summary(self._summary, 1, sum(batch.rows))
        if not self._histories or min(map(len, self._histories.values())) == _HISTORY:
            self._engine.notices.warn(
                "The workers read their data in different orders, so the chief sends its batches "
                "to the others, which is slower. Only the chief's rows are used. If the workers "
                "have the same rows, give the data's shuffle the same seed on every worker. If "
                "each has its own, pass `strategy.distribute_datasets_from_function(...)`.",
                UserWarning,
            )
        return chiefs

    def _has_same_rows(self, agreed: np.ndarray) -> bool:
        """Returns whether the batches differ only by a random augmentation, which is harmless."""
        self._histories = {
            index: history
            for index, history in self._histories.items()
            if index < len(self._samples) and agreed[index]
        }
        for index, history in self._histories.items():
            history.append(checksums.evidence(self._samples[index]))
        return any(checksums.identifies_rows(history, 3) for history in self._histories.values())

    def _chiefs(self, batch: Batch) -> Batch:
        team, (data,) = self._engine.team, batch.parts
        with tf.device("CPU:0"):
            tensors = [t if team.is_chief else tf.zeros([0], t.dtype) for t in flat_tensors(data)]
            received = team.gather_tensors(tensors, "chief's batch")[0]
            specs = [spec_like(leaf, [None] * leaf.shape.rank) for leaf in batches.leaves(data)]
            data = replace_tensors(batches.with_leaves(data, specs), received)
        return batches.make_batch(data, self._engine.replicas)

    def _begin_summary(self, summary: RowSummary, batch: Batch, chiefs: Batch) -> None:
        """Reads ahead, so that workers with different data are refused before a step runs."""
        size = sum(np.asarray(tensor).nbytes for tensor in flat_tensors(chiefs.parts))
        count = min(_BYTES_AHEAD // (size + 1) + 2, _BATCHES_AHEAD)
        seen = {*summary.add(batch), *self._extend_summary(summary, count, sum(batch.rows))}
        if self._summary and self._origin.is_cut_short and not self._is_augmented(batch):
            self._search(summary, seen, sum(chiefs.rows))

    def _extend_summary(self, summary: RowSummary, count: int, rows: int) -> list[int]:
        """Reads `count` batches ahead, and returns the checksums of their rows.

        It compares the workers' summaries at the end of a pass. Since a pass may have no end, it
        also does so whenever the number of batches has doubled.
        """
        team, ahead = self._engine.team, list(itertools.islice(self._own, count))
        self._ahead.extend(ahead)
        seen = [row for batch in ahead for row in summary.add(batch)]
        is_due = team.is_chief and summary.batches >= self._next_audit
        goes_on, is_due = team.any([len(ahead) == count, is_due], "end of the data")
        if not goes_on:
            self._summary = None
            self._compare_passes(summary, rows)
        elif is_due:
            self._next_audit = 2 * summary.batches
            self._audit(summary)
        return seen

    def _audit(self, summary: RowSummary) -> list[RowSummary]:
        """Returns all summaries. Raises if the chief's data repeats without another's rows."""
        facts = self._engine.team.gather_json(vars(summary), "rows")
        summaries = [RowSummary(**fact) for fact in facts]
        for index, other in enumerate(summaries[1:], start=1):
            if summaries[0].repeats_without(other):
                agreement.refuse_own_data(index)
        return summaries

    def _compare_passes(self, summary: RowSummary, rows: int) -> None:
        engine = self._engine
        chiefs, *others = self._audit(summary)
        draws = engine.team.gather_json(
            self._origin.draws() or self._origin.proves_to_draw(), "rows"
        )
        if any(draws):
            return
        for index, other in enumerate(others, start=1):
            if chiefs.lacks_rows_of(other, may_be_augmented=None in draws):
                agreement.refuse_own_data(index)
        if any(other.rows != chiefs.rows for other in others):
            agreement.require_same_rows(engine, rows)
            agreement.require_same_contents(engine, f"{summary.rows} rows left")

    def _is_augmented(self, batch: Batch) -> bool:
        """Returns whether the workers' next batches agree in a tensor that identifies the rows."""
        coming = [checksums.samples(b) for b in (batch, *itertools.islice(self._ahead, _HISTORY))]
        own = [[checksums.evidence(samples[i]) for samples in coming] for i in self._histories]
        return any(
            histories.count(histories[0]) == len(histories)
            and checksums.identifies_rows(histories[0], 3)
            for histories in zip(*self._engine.team.gather_json(own, "rows"), strict=True)
        )

    def _search(self, summary: RowSummary, seen: set[int], batch_size: int) -> None:
        """Raises unless every worker comes upon some of the rows that the chief has read ahead.

        Two shuffles of N rows have about m * n / N rows in common among their first m and n. The
        chief must keep what it reads, but the others need not, so they can read much further.
        """
        team = self._engine.team
        wanted = set(team.gather_json([*summary.counts] if team.is_chief else [], "rows")[0])
        found, enough = wanted & seen, min(_ROWS_TO_FIND, (len(wanted) + 1) // 2)
        limit = min(_BATCHES_SEARCHED, _ROWS_SEARCHED // max(batch_size, 1))
        has_ended = False
        while True:
            is_lost = has_ended or summary.batches >= limit
            table = team.gather_integers([len(found) < enough, is_lost], "search for rows")
            searching = table[:, 0].astype(bool)
            if not searching.any():
                return
            if (lost := np.flatnonzero(searching & table[:, 1].astype(bool))).size:
                agreement.refuse_own_data(int(lost[0]))
            self._histories.clear()  # From here on, all of the pass's batches are the chief's.
            for _ in range(_BATCHES_IN_A_ROUND if searching[team.index] else 0):
                if (batch := next(self._own, None)) is None:
                    has_ended = True
                    break
                found |= wanted.intersection(summary.add(batch))
                self._ahead.append(self._ahead[-1])  # A placeholder for the chief's batch.
