"""Chooses the pieces for one batch: their lengths, their rows, and the replica for each row.

Every choice follows from the batch, the step's sizes and the length of the job. No clock and no
earlier batch counts, so all workers choose alike, and so does a job that resumes.
"""

import dataclasses
import functools
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The lengths of a ladder's rungs within each factor of 16, from coarse to fine. Each ladder has
# the rungs of the coarser ones, so a job that uses several compiles no shape twice.
_LADDERS = (
    (1, 1 / 4),
    (1, 1 / 2, 1 / 4, 1 / 8),
    tuple(a / 2**n for n in range(4) for a in (1, 0.75)),
)
_FACTORS = 3  # Of 16, that a ladder spans.
_USUAL_SPREAD = 12  # A job's longest rows, over its shortest.
_MULTIPLE = 8  # Lengths are multiples of this, unless the full length is short.
# A piece holds at least so many times its fixed cost in arithmetic. More would waste filler rows.
_FIXED_COSTS = 2
_NEARLY_FULL, _NEGLIGIBLE = 0.75, 0.05


@dataclasses.dataclass(frozen=True)
class Costs:
    """What a piece takes, in the units of the memory planner."""

    fixed: float  # For reading the weights, adding up the gradients and starting the kernels.
    of_a_row: dict[tuple[int, ...], float]  # Times the lengths of these sequences.
    of_compiling: float  # For each shape of piece.
    full: tuple[int, ...]  # The sequences' lengths.
    timeless: float  # The share of a row's memory that does not shrink with its lengths.

    def row(self, lengths: np.ndarray) -> np.ndarray:
        """Returns what rows take, whose lengths are along the last axis."""
        terms = (
            cost * lengths[..., list(own)].prod(-1, float) for own, cost in self.of_a_row.items()
        )
        return sum(terms, np.zeros(lengths.shape[:-1]))

    def at_full_length(self, rows: int) -> float:
        return self.fixed + rows * float(self.row(np.array(self.full)))

    def share(self, sequence: int) -> float:
        """Returns the share of a full row's cost that grows with one sequence."""
        without = np.array(self.full)
        without[sequence] = 0
        return 1 - float(self.row(without)) / max(float(self.row(np.array(self.full))), 1)

    def rows_for(self, lengths: np.ndarray, held: int) -> int:
        """Returns the rows of a piece of these lengths, for a replica that has `held` in all."""
        enough = max(math.ceil(_FIXED_COSTS * self.fixed / max(float(self.row(lengths)), 1)), 1)
        return math.ceil(held / max(round(held / enough), 1))


class Rung(NamedTuple):
    rows: int
    lengths: tuple[int, ...]


class Ladder:
    """The shapes that the pieces of one batch may have."""

    def __init__(self, costs: Costs, lengths: np.ndarray, fineness: int, held: int) -> None:
        self._costs, self._held, full = costs, held, np.array(costs.full)
        shares = np.array([costs.share(sequence) for sequence in range(len(full))])
        filled = (lengths / full).mean(0)
        main = int((shares * filled).argmax())
        # The other sequences keep a fixed ratio to the costliest, or there would be many shapes.
        ratios = 2.0 ** np.ceil(np.log2(filled / filled[main]) + 0.5)
        ratios[(filled > _NEARLY_FULL) | (shares < _NEGLIGIBLE)] = np.inf
        ratios[main] = 1
        steps = np.where(full >= 16 * _MULTIPLE, _MULTIPLE, np.maximum(full // 16, 1))
        fractions = sorted(own / 16**n for n in range(_FACTORS) for own in _LADDERS[fineness])
        rungs = (np.minimum(np.ceil(full * ratios * f / steps) * steps, full) for f in fractions)
        rungs = (rung for rung in rungs if rung[main] >= min(2 * steps[main], full[main]))
        self._rung = functools.cache(self._new_rung)
        self._cost = functools.cache(self._new_cost)
        self.lengths = np.unique(np.array([*rungs, full], int), axis=0)  # Each covers the last.

    def pieces(
        self, lengths: np.ndarray, most_rows: int | None = None
    ) -> tuple[np.ndarray, list[tuple[Rung, int]]]:
        """Returns one replica's rows, the longest first, and each piece with its number of them.

        Args:
            most_rows: How many rows of full length fit the memory.
        """
        needed = (self.lengths[None] < lengths[:, None]).any(2).sum(1)
        order = np.argsort(-needed, kind="stable")
        rungs = [self._rung(index, most_rows) for index in range(len(self.lengths))]
        found, start = [], 0
        while left := max(len(order) - start, 0):
            rung = rungs[first := needed[order[start]]]
            if rung.rows > left:  # A longer piece with less filler may take the last rows faster.
                rung = min((own for own in rungs[first:] if own.rows >= left), key=self._cost)
            found.append((rung, min(rung.rows, left)))
            start += rung.rows
        return order, found

    def _new_cost(self, rung: Rung) -> float:
        return self._costs.fixed + rung.rows * float(self._costs.row(np.array(rung.lengths)))

    def _new_rung(self, index: int, most_rows: int | None) -> Rung:
        costs, lengths = self._costs, self.lengths[index]
        rows = costs.rows_for(lengths, self._held)
        if most_rows:
            memory = costs.timeless + (1 - costs.timeless) * (lengths / costs.full).max()
            rows = min(rows, max(int(most_rows / memory), most_rows))
        return Rung(rows, tuple(lengths.tolist()))

    def cost(self, shards: Sequence[np.ndarray]) -> tuple[float, int]:
        """Returns what the slowest replica takes, and how many shapes such batches will need."""
        rungs = [[rung for rung, _ in self.pieces(lengths)[1]] for lengths in shards]
        times = (sum(map(self._cost, own)) for own in rungs)
        known = self.lengths.tolist()
        used = [known.index(list(rung.lengths)) for own in rungs for rung in own]
        return float(max(times)), min(max(used) - min(used) + 2, len(known))


def best(costs: Costs, shards: Sequence[np.ndarray], steps: float) -> tuple[Ladder, float]:
    """Returns the ladder for a job of `steps` such batches, and what the job takes with it.

    It goes by the waste that each ladder has on average. This batch's luck with the rungs would
    have the next batch choose another ladder, and the job would compile the shapes of both.
    """
    lengths, held = np.concatenate(shards), max(map(len, shards))
    work = steps * held * float(costs.row(lengths).mean())

    def expected(fineness: int) -> float:
        ratio = 16 ** (1 / len(_LADDERS[fineness]))  # Between one rung and the next.
        shapes = 1 + math.log(_USUAL_SPREAD, ratio)
        return work * (ratio - 1) / math.log(ratio) + shapes * costs.of_compiling

    ladder = Ladder(costs, lengths, min(range(len(_LADDERS)), key=expected), held)
    cost, shapes = ladder.cost(shards)
    return ladder, steps * cost + shapes * costs.of_compiling


def dealt(row_costs: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
    """Gives each replica its number of rows, so that all have about the same work."""
    hands: list[list[int]] = [[] for _ in counts]
    waiting = [(0.0, replica) for replica, count in enumerate(counts) if count]
    for row in np.argsort(-row_costs, kind="stable").tolist():
        load, replica = heapq.heappop(waiting)
        hands[replica].append(row)
        if len(hands[replica]) < counts[replica]:
            heapq.heappush(waiting, (load + row_costs[row], replica))
    return [np.array(hand, int) for hand in hands]


def table(pieces: Sequence[tuple[Rung, int]], held: int) -> np.ndarray:
    """Returns the table that the loop reads. The first piece without rows ends the loop."""
    found, start = np.zeros((held + 1, 3 + len(pieces[0][0].lengths)), np.int32), 0
    for index, (rung, count) in enumerate(pieces):
        found[index] = rung.rows, *rung.lengths, start, rung.rows - count
        start += count
    return found
