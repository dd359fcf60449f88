"""Lists the ways to run a step in less memory, and estimates the bytes and the time of each.

A choice combines micro-batches, tiles and recomputing (activation checkpointing). This module works
on lists of tasks only, and makes no TensorFlow operation.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from keras_xla_dist.core.memory import tiling
from keras_xla_dist.core.memory.footprint import Footprint, footprint
from keras_xla_dist.core.memory.micro_batches import MicroBatches
from keras_xla_dist.core.memory.reading import Draft
from keras_xla_dist.core.memory.recomputing import Recomputing
from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.partition import sizes

_PARTS = None, 4, 16, 64
_STEPS = 8  # The share that is recomputed grows in this many steps.
_AS_LEAN = 1.03


class Choice(NamedTuple):
    """A choice says how far a step uses micro-batches, tiles and recomputing."""

    rows: int | None = None  # The rows of a micro-batch, or None for no micro-batches.
    parts: int | None = None  # How many tiles the largest tensor has. None takes the default tiles.
    share: float = 0  # The share of the activations that is recomputed.


class Pieces(Protocol):
    """Provides the loop that takes the place of micro-batches in a step that skips padding."""

    rows: int  # How many rows of full length the fastest piece has.

    def of(self, rows: int | None) -> Sequence[Task] | None: ...


class Choices:
    """Builds and prices the tasks for each `Choice` of one step, and searches among the choices."""

    def __init__(self, draft: Draft, pieces: Pieces | None = None) -> None:
        self._draft, self._pieces = draft, pieces
        self.first = Choice(pieces.rows if pieces else None)  # The choice to take if it fits.
        self.tasks: Callable[[Choice], Sequence[Task]] = functools.lru_cache(2)(self._tasks)
        self.footprint: Callable[[Choice], Footprint] = functools.cache(self._footprint)
        self._in_micro_batches = functools.cache(self._micro_batched)
        self._tiled = functools.cache(self._with_tiles)

    def fastest(
        self, excess: Callable[[Choice], float], most_cost: float, may_divide: bool
    ) -> Choice | None:
        """Returns the cheapest choice that fits and costs less than `most_cost`, or None.

        `excess` says by how many bytes a choice is too large. Micro-batches are tried only if
        `may_divide` is true. The search assumes that each way of saving takes more time and less
        memory, the further it goes.
        """
        best = None
        for rows in self._rows if may_divide else [None]:
            if self.footprint(Choice(rows)).cost >= most_cost:
                break
            if excess(Choice(rows)) > 0 and excess(Choice(rows, _PARTS[-1], 1)) > 0:
                continue
            for parts in _PARTS:
                if self.footprint(Choice(rows, parts)).cost >= most_cost:
                    break
                found = self._least_recomputing(Choice(rows, parts), excess, most_cost)
                if found and self.footprint(found).cost < most_cost:
                    best, most_cost = found, self.footprint(found).cost
        return best

    def _least_recomputing(
        self, none: Choice, excess: Callable[[Choice], float], most_cost: float
    ) -> Choice | None:
        if (before := excess(none)) <= 0:
            return none
        if (after := excess(everything := none._replace(share=1))) > 0:
            return None
        # Bytes and time follow the share closely, and each choice takes long to price.
        share = before / (before - after)
        least, most = (self.footprint(choice).cost for choice in (none, everything))
        if least + share * (most - least) >= most_cost:
            return None
        steps = range(max(math.ceil(share * _STEPS), 1), _STEPS + 1)
        return next(one for n in steps if excess(one := none._replace(share=n / _STEPS)) <= 0)

    def leanest(self, may_divide: bool) -> Choice:
        """Returns the fastest of the choices that need about the least memory."""
        ends = dict.fromkeys([None, self._rows[-1] if may_divide else None])
        all_ = list(itertools.starmap(Choice, itertools.product(ends, _PARTS, (0, 1))))
        peaks = {choice: self.footprint(choice).peak(self._draft.on_rows(1)) for choice in all_}
        lean = (choice for choice in all_ if peaks[choice] <= _AS_LEAN * min(peaks.values()))
        return min(lean, key=lambda choice: self.footprint(choice).cost)

    @functools.cached_property
    def micro_batches(self) -> MicroBatches:
        return MicroBatches(self._draft, self._draft.tasks)

    @property
    def allow_micro_batches(self) -> bool:
        return self._rows != [None]

    @functools.cached_property
    def _rows(self) -> list[int | None]:
        total = self.first.rows or sizes.estimate(self.micro_batches.rows)
        halves = [-(-total // 2**power) for power in range(1, max(total - 1, 0).bit_length() + 1)]
        can_divide = halves and (self._pieces or self._in_micro_batches(halves[0]))
        return [self.first.rows, *halves] if can_divide else [self.first.rows]

    def _micro_batched(self, rows: int | None) -> Sequence[Task] | None:
        if self._pieces:
            return self._pieces.of(rows)
        return self._draft.tasks if rows is None else self.micro_batches.of(rows)

    def _with_tiles(self, rows: int | None, parts: int | None) -> list["_TaskList"]:
        """Returns the step, and then the body of each loop over micro-batches."""
        draft, listed = self._draft, self._in_micro_batches(rows)
        assert listed is not None
        scopes = [(listed, draft.results)]
        scopes += [(task.loop.body, task.loop.results) for task in listed if task.loop]
        largest = max(tiling.largest_seed(own, draft.lanes) for own, _ in scopes) if parts else 0
        tile_bytes = max(largest // parts, 1) if parts else None
        return [_TaskList(draft, own, results, tile_bytes) for own, results in scopes]

    def _tasks(self, choice: Choice) -> Sequence[Task]:
        share = 0 if self._draft.is_staged and choice.rows else choice.share
        outer, *inner = (scope.of(share) for scope in self._tiled(*choice[:2]))
        if not inner:
            return outer
        bodies = iter(inner)
        return [
            dataclasses.replace(task, loop=dataclasses.replace(task.loop, body=next(bodies)))
            if task.loop and task.loop.is_micro_batch
            else task
            for task in outer
        ]

    def _footprint(self, choice: Choice) -> Footprint:
        return footprint(self.tasks(choice), self._draft.results, self._draft.lanes)


class _TaskList:
    """Holds tasks that are tiled and recomputed by themselves: the step's, or a loop body's."""

    def __init__(
        self, draft: Draft, listed: Sequence[Task], results: Sequence[Item], tile_bytes: int | None
    ) -> None:
        self._results, self._lanes, self._tile_bytes = results, draft.lanes, tile_bytes
        self._listed = self._tiled(listed)

    @functools.cached_property
    def _recomputing(self) -> Recomputing:
        return Recomputing(self._listed, self._results, self._lanes)

    def of(self, share: float) -> Sequence[Task]:
        if not share and all(task.block is None for task in self._listed):
            return self._listed
        listed = self._recomputing.of(share)
        # What no longer waits for the backward pass, such as attention scores, may now be tiled
        # too.
        return listed if self._tile_bytes is None else self._tiled(listed)

    def _tiled(self, listed: Sequence[Task]) -> Sequence[Task]:
        return tiling.tiled(listed, self._results, self._lanes, self._tile_bytes)
