"""Sees to it that the workers take their rows from one and the same global batch."""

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
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.workers import agreement

CODES = 16  # Checksums in a batch's announcement. Any further tensors share them.
_HISTORY = 8
_BATCHES_AHEAD, _BYTES_AHEAD = 256, 2**26
_KEPT_ROWS = 1024
_CHANCE_OVERLAP = 0.02


@dataclasses.dataclass(frozen=True)
class Origin:
    """What is known of where batches come from. It is asked only once they differ."""

    # Whether reading changes rows at random, if that is known.
    draws: Callable[[], bool | None] = lambda: None
    # The same, when a pass has been read to its end and the data is free to be tried.
    proves_to_draw: Callable[[], bool | None] = lambda: None
    # Equal for the same rows in any order, as far as that shows without reading.
    contents: Callable[[], Any] = lambda: None


class Referee:
    """One pass over this worker's batches, which gives way to the chief's where they differ."""

    def __init__(self, engine: Engine, own: Iterator[Batch], origin: Origin) -> None:
        self._engine = engine
        self._own = own
        self._origin = origin
        self._ahead: collections.deque[Batch] = collections.deque()
        self._samples: list[Any] = []
        self._has_differed = False
        self._census: _Census | None = None
        # For each checksum on which the workers have always agreed.
        self._histories: dict[int, collections.deque[tuple[int, float]]] = {
            index: collections.deque(maxlen=_HISTORY) for index in range(CODES)
        }

    def __iter__(self) -> "Referee":
        return self

    def __next__(self) -> Batch:
        return self._ahead.popleft() if self._ahead else next(self._own)

    def codes(self, batch: Batch) -> list[int]:
        """Samples the batch that is to be settled next."""
        self._samples = checksums.samples(batch)
        return [checksums.checksum(self._samples[index::CODES]) for index in range(CODES)]

    def settle(self, batch: Batch, codes: np.ndarray, has_one_shape: bool) -> Batch:
        """Returns the batch to use, given each worker's `codes` for its own."""
        agreed = (codes == codes[0]).all(axis=0)
        if has_one_shape and agreed.all():
            return batch
        is_first, self._has_differed = not self._has_differed, True
        if is_first:
            agreement.require_same_contents(self._engine, self._origin.contents())
            draws = self._origin.draws()
            any_draws, any_is_fixed = self._engine.team.any([bool(draws), draws is False], "data")
            self._census = None if any_draws else _Census()
            if any_is_fixed:
                self._histories.clear()
        if self._has_same_rows(agreed) and has_one_shape:
            self._census = None
            return batch
        chiefs = self._chiefs(batch)
        if self._census:
            size = sum(np.asarray(tensor).nbytes for tensor in flat_tensors(chiefs.parts))
            count = min(_BYTES_AHEAD // (size + 1) + 1, _BATCHES_AHEAD) if is_first else 1
            self._take_census(self._census, [batch] * is_first, count, sum(batch.rows))
        if not self._histories or min(map(len, self._histories.values())) == _HISTORY:
            self._engine.notices.warn(
                "The workers read their data in different orders, so the chief sends its batches "
                "to the others. Results are right, but steps are slower. To spare that, give the "
                "data's shuffle the same seed on every worker.",
                UserWarning,
            )
        return chiefs

    def _has_same_rows(self, agreed: np.ndarray) -> bool:
        """Whether the batches differ only by a random augmentation, which does no harm."""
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

    def _take_census(self, census: "_Census", read: list[Batch], count: int, rows: int) -> None:
        """Raises at a pass's end if the workers had different rows. It reads `count` batches ahead,
        so that a short pass is refused before its first step."""
        engine, ahead = self._engine, list(itertools.islice(self._own, count))
        self._ahead.extend(ahead)
        for batch in read + ahead:
            census.add(batch)
        if engine.team.any([len(ahead) == count], "end of the data")[0]:
            return
        self._census = None
        facts = [self._origin.proves_to_draw(), dataclasses.asdict(census)]
        draws, all_facts = zip(*engine.team.gather_json(facts, "rows"), strict=True)
        if any(draws):
            return
        chiefs, *others = (_Census(**fact) for fact in all_facts)
        for index, other in enumerate(others, start=1):
            if chiefs.lacks_rows_of(other, may_be_augmented=None in draws):
                agreement.refuse_own_data(index)
        if any(other.rows != chiefs.rows for other in others):
            agreement.require_same_rows(engine, rows)
            agreement.require_same_contents(engine, f"{census.rows} rows left")


@dataclasses.dataclass
class _Census:
    """The rows of a pass in any order, as checksums for each tensor."""

    rows: int = 0
    totals: list[int] = dataclasses.field(default_factory=list)
    # The smallest ones are a sample that all workers draw alike.
    smallest: list[list[int]] = dataclasses.field(default_factory=list)

    def add(self, batch: Batch) -> None:
        self.rows += sum(batch.rows)
        for index, leaf in enumerate(batches.leaves(batch.parts)):
            if index == len(self.totals):
                self.totals.append(0)
                self.smallest.append([])
            if isinstance(leaf, tf.Tensor) and index not in batch.odd_leaves:
                rows = checksums.of_rows(leaf)
                self.totals[index] += sum(rows)
                self.smallest[index] = sorted({*self.smallest[index], *rows})[:_KEPT_ROWS]

    def lacks_rows_of(self, other: "_Census", may_be_augmented: bool) -> bool:
        columns = zip(self.totals, other.totals, self.smallest, strict=False)
        if may_be_augmented and any(a == b and len(kinds) > 1 for a, b, kinds in columns):
            return False
        return any(
            len({*ours} & {*theirs}) < _CHANCE_OVERLAP * len(theirs)
            for ours, theirs in zip(self.smallest, other.smallest, strict=False)
        )
