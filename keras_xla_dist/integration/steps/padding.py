"""Decides for each batch whether to skip its padding, and divides it into pieces if so."""

import collections
import dataclasses
import math
from collections.abc import Hashable

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST
from keras_xla_dist.core.graph.structures import flat_tensors
from keras_xla_dist.core.padding import ladder as ladders
from keras_xla_dist.core.padding.ladder import Ladder, Rung
from keras_xla_dist.core.padding.skipping import CannotSkip
from keras_xla_dist.core.run.driver import Driver
from keras_xla_dist.integration.data import batches, dealing
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.words import counted

# A second of a device's time, in the units of the memory planner.
_CPU_SECOND, _GPU_SECOND = 1e11, 4e14
# The host's seconds for one batch, and for each of its rows.
_PER_BATCH, _PER_ROW = 2e-3, 5e-6
_WORTH_PROVING = 2.0  # Seconds of a whole job.
_MOST_SHARE = 0.85  # Of its time at full length, that a job may take without its padding.
# A job of unknown length is taken to go on for this share of the steps that it has done. What it
# spends on compiling is then at most a tenth of its time, even if it ends at once.
_GOES_ON = 0.1
_NONE = "this batch has little or none"
_SHORTEST = 16  # Positions.


@dataclasses.dataclass(frozen=True)
class Padding:
    """What a step does about the padding of one batch."""

    is_skipped: bool
    real_share: float | None = None  # Of the positions. None if the step could not tell.
    reason: str = ""  # Why it is not skipped.
    pieces: tuple[
        tuple[int, int], ...
    ] = ()  # The rows and the length of the busiest replica's pieces.

    @property
    def is_worth_saying(self) -> bool:
        return self.reason != _NONE

    def __str__(self) -> str:
        share = "" if self.real_share is None else f" {self.real_share:.0%} of the tokens are real."
        if not self.is_skipped:
            return f"Padding is not skipped, because {self.reason}.{share}"
        counts = collections.Counter(self.pieces).items()
        shapes = ", ".join(f"{n} of shape {rows}x{length}" for (rows, length), n in counts)
        return f"Padding is skipped.{share} The busiest replica runs these pieces: {shapes}."


@dataclasses.dataclass(frozen=True)
class Skipped:
    """One batch, ready to run in pieces."""

    driver: Driver
    batch: Batch  # With its rows dealt to the replicas.
    hands: dealing.Hands
    lengths: np.ndarray  # Of the rows in the batch as it was given.
    ladder: Ladder
    tokens: int  # The live positions of the global batch, or 0 if other workers have some of it.
    shapes: set[Rung] = dataclasses.field(default_factory=set)  # Of the pieces in its tables.

    def tables(self, most_rows: int | None) -> list[tf.Tensor]:
        """Takes how many full rows fit the memory, and returns all local replicas' tables."""
        hands, arrays = self.hands, []
        for places, numbers in zip(
            hands.places[hands.local], hands.numbers[hands.local], strict=True
        ):
            order, pieces = self.ladder.pieces(self.lengths[places], most_rows)
            self.shapes.update(rung for rung, _ in pieces)
            arrays += [ladders.table(pieces, len(order)), order, numbers]
        with tf.device(HOST):
            return [tf.constant(array, tf.int32) for array in arrays]


class Skipper:
    """Holds the proofs for one kind of step, one for each shape of batch."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._drivers: dict[Hashable, Driver | str] = {}  # Or why there is none.
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._compiled: set[tuple[Driver, Rung]] = set()
        self.job_steps: int | None = None  # Of the last call, if it knew them.

    def prepared(self, batch: Batch, driver: Driver, job_steps: int | None) -> Skipped | None:
        """Returns None if the batch is to run at full length, by `driver`."""
        mode = self._engine.options.skip_padding
        if mode is False:
            return None
        self.job_steps = job_steps
        self._seen[batch.key] += 1
        steps = self._expected_steps(batch, job_steps)
        if mode == "auto" and not (self._may_pay(batch, driver, steps) and _looks_padded(batch)):
            return None
        skipped, verdict = self._decided(batch, driver, steps)
        if skipped is None and mode is True:
            raise ValueError(
                f"`skip_padding=True` cannot be used, because {verdict.reason}. No weight has "
                "changed. Mask the padding wherever positions are mixed or added up, give the "
                "loss sample weights, and pass metrics as `weighted_metrics`. Or use "
                '`Options(skip_padding="auto")`, which runs such a step at full length.'
            )
        return skipped

    def preview(self, batch: Batch, driver: Driver, job_steps: int) -> tuple[Driver, Padding]:
        """Returns the driver that would run `batch`, and changes no later step."""
        mode = self._engine.options.skip_padding
        if mode is False:
            return driver, Padding(False, reason="`skip_padding` is False")
        if mode == "auto" and not _looks_padded(batch):
            return driver, Padding(False, reason=_NONE)
        twin = Skipper(self._engine)
        twin._drivers = dict(self._drivers)
        skipped, verdict = twin._decided(batch, driver, self.job_steps or job_steps)
        return skipped.driver if skipped else driver, verdict

    def has_new_shapes(self, skipped: Skipped) -> bool:
        """Follows a step, and returns whether XLA has had to compile a piece for it."""
        before = len(self._compiled)
        self._compiled.update((skipped.driver, rung) for rung in skipped.shapes)
        return len(self._compiled) > before

    def _expected_steps(self, batch: Batch, job_steps: int | None) -> float:
        """Returns how many steps of this shape a compilation may be spread over."""
        done = self._seen.total()
        steps = max(job_steps or 0, _GOES_ON * done)
        if any(axis for _, axis in batch.undeclared):  # The next batch may have other lengths.
            steps *= (self._seen[batch.key] - 1) / done
        return max(steps, 1)

    def _may_pay(self, batch: Batch, driver: Driver, steps: float) -> bool:
        """Rules out small jobs at no cost, and quick steps once their cost is known."""
        known, held = self._drivers.get((driver, batch.key)), max(batch.held)
        if isinstance(known, Driver) and known.skipping:
            return known.skipping.costs.at_full_length(held) * (1 - _MOST_SHARE) > self._host(batch)
        longest = max((shape[1] or 0 for *_, shape in batch.shapes[0] if len(shape) > 1), default=0)
        most = driver.program.variable_bytes * held * longest * steps
        return known is None and most > _WORTH_PROVING * self._second

    @property
    def _second(self) -> float:
        return _GPU_SECOND if self._engine.replicas.have_own_memory else _CPU_SECOND

    def _host(self, batch: Batch) -> float:
        return (_PER_BATCH + _PER_ROW * sum(batch.held)) * self._second

    def _proved(self, batch: Batch, driver: Driver) -> Driver | str:
        if driver.program.why_not_compiled and self._engine.effective_mode():
            return driver.program.why_not_compiled
        if batch.uneven_axes:
            return "the replicas' batches differ in length"
        if not all(isinstance(leaf, tf.Tensor) for leaf in batches.leaves(batch.parts[0])):
            return "the batch has ragged or sparse tensors"
        if (key := (driver, batch.key)) not in self._drivers:
            tensors = batches.step_tensors(batch, self._engine.replicas)
            try:
                self._drivers[key] = driver.without_padding(tensors, flat_tensors(batch.parts[0]))
            except CannotSkip as obstacle:
                self._drivers[key] = str(obstacle)
        return self._drivers[key]

    def _decided(self, batch: Batch, plain: Driver, steps: float) -> tuple[Skipped | None, Padding]:
        if isinstance(driver := self._proved(batch, plain), str):
            return None, Padding(False, reason=driver)
        skipping = driver.skipping
        assert skipping is not None
        costs, hands = skipping.costs, dealing.as_given(batch, self._engine.replicas.first_id)
        lengths = np.concatenate(
            [skipping.lengths.of(flat_tensors(x), batches.count_rows(x)) for x in batch.parts]
        )
        row_costs = costs.row(lengths)
        if skipping.may_deal_rows and batch.is_global:
            hands = dealing.dealt(batch, hands, row_costs)
        ladder, cost = ladders.best(costs, [lengths[own] for own in hands.places], steps)

        main = max(range(len(costs.full)), key=costs.share)
        share = float(lengths[hands.real, main].mean() / costs.full[main])
        allowed = _MOST_SHARE * costs.at_full_length(max(batch.held)) - self._host(batch)
        pays = cost <= steps * allowed + costs.of_compiling
        if not pays and self._engine.options.skip_padding == "auto":
            job = counted(math.ceil(steps), "step")
            reason = f"that would not pay for its compilations in a job of {job}"
            return None, Padding(False, share, reason)
        _, busiest = ladder.pieces(lengths[max(hands.places, key=lambda own: row_costs[own].sum())])
        pieces = tuple((rung.rows, rung.lengths[main]) for rung, _ in busiest)
        tokens = int(lengths[hands.real, main].sum()) * (len(hands.real) == sum(batch.rows))
        skipped = Skipped(driver, dealing.reordered(batch, hands), hands, lengths, ladder, tokens)
        return skipped, Padding(True, share, pieces=pieces)


def _looks_padded(batch: Batch) -> bool:
    """Returns whether many rows of an input end in a run of one value, and start with another."""
    for leaf in (leaf for part in batch.parts for leaf in batches.leaves(part)):
        is_dense = isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string
        if is_dense and leaf.shape.rank in (2, 3) and leaf.shape[1] >= _SHORTEST:
            values = np.asarray(leaf)
            first, late, last = (
                values[:, i].reshape(len(values), -1) for i in (0, -len(values[0]) // 8, -1)
            )
            if ((late == last).all(1) & (first != last).any(1)).mean() >= 0.25:
                return True
    return False
