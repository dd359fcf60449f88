"""Chooses the fastest way to run a step that fits a device's memory.

Estimates rank the choices. Near the limit, XLA's own buffer assignment has the last word.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.memory import blocks, measuring, tasks
from keras_xla_dist.core.memory.choices import Choice, Choices, Pieces
from keras_xla_dist.core.memory.footprint import footprint
from keras_xla_dist.core.memory.fusion import is_view
from keras_xla_dist.core.memory.obstacles import Obstacles
from keras_xla_dist.core.memory.reading import Draft
from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.trace import Trace
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Control, Plan, Region, last_uses

# An estimate that fits this many times is trusted. A step with loops needs a wider margin, since
# estimates cannot size what a loop keeps in its tensor lists.
_MARGIN, _MARGIN_WITH_LOOPS = 2, 64
# For a device's own limit: a first step that runs out moves to a leaner plan.
_MARGIN_ON_DEVICES = 1.5
_HOPEFUL = 0.6  # XLA is asked about the plain step, if this much of its estimate would fit.
_MOST_TRIES = 4
_WORTH_A_TRY = 1.03  # The gain in speed for which one more plan is compiled.
_GPU_ALIGNMENT = 256  # Bytes, to which the allocator rounds each buffer up.


class Saving(NamedTuple):
    """A saving is bytes that the caller could free on each device, and a factor on step time."""

    bytes: int
    cost: float
    allows_micro_batches: bool = True


@dataclasses.dataclass(frozen=True)
class Room:
    """Describes a device's memory in bytes: the variables, the limit and possible savings."""

    resident: int  # Weights and optimizer state.
    limit: int | None = None
    is_asked_for: bool = False  # The limit is the user's, not the device's.
    savings: Sequence[Saving] = ()  # Each includes the earlier ones.
    obstacles: Sequence[str] = ()  # Why the caller cannot save more, for the error.


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """Describes what a step does to save memory."""

    tiles: dict[str, int]  # The number of tiles, by the layer whose result is never whole.
    micro_batches: int
    recomputed: float  # The share of the forward pass that runs twice.
    cost: float  # The estimated time, relative to the step with no savings.
    shards_optimizer: bool = False
    shards_weights: bool = False

    def __str__(self) -> str:
        names = list(self.tiles)
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        sharded = ["weights"] * self.shards_weights + ["optimizer"] * self.shards_optimizer
        parts = [
            f"computes {names[0]}{more} in {max(self.tiles.values())} tiles" if names else "",
            f"runs in {self.micro_batches} micro-batches" if self.micro_batches > 1 else "",
            f"recomputes {max(self.recomputed, 0.01):.0%} of the forward pass"
            if self.recomputed
            else "",
            f"shards the {' and the '.join(sharded)}" if sharded else "",
        ]
        if not any(parts):
            return "The step uses no tiles, micro-batches, recomputation or sharding."
        doing = ", and ".join(filter(None, parts))
        return f"The step {doing}, in an estimated {self.cost:.2f} times the time."


class Usage(NamedTuple):
    """Holds the bytes that a step needs in addition to the weights and the optimizer's state."""

    peak: int
    temporaries: int | None  # The bytes in use while the batch is worked on, as XLA reports them.
    scales: Mapping[int, float]  # XLA's scratch space over the estimate, by group.


@dataclasses.dataclass(frozen=True)
class Decision:
    """Holds the planner's choice, the savings that it needs, and whether it fits."""

    choice: Choice
    saving: int = 0  # How many of the room's savings it needs.
    usage: Usage | None = None  # None if there was no need to measure it.
    fits: bool = True


class Planner:
    """Plans one step for one size of batch."""

    def __init__(
        self,
        draft: Draft,
        trace: Trace,
        plain: Plan,
        measure: measuring.Measure,
        pieces: Pieces | None = None,
    ) -> None:
        self._draft, self._trace, self._plain, self._measure = draft, trace, plain, measure
        self._choices = Choices(draft, pieces)
        self.saves = functools.cache(lambda choice: self._choices.tasks(choice) is not draft.tasks)
        self.written = functools.cache(self._write)
        self.measured: Callable[[Choice], Usage] = functools.cache(self._measured)

    def plan(self, choice: Choice) -> Plan:
        return self.written(choice)[0]

    def estimated(self, choice: Choice, with_temporaries: bool = False) -> Usage:
        found = self._choices.footprint(choice)
        on_rows = (
            own for group, own in found.stages.items() if group in self._draft.groups_on_rows
        )
        temporaries = max((stage.held + stage.scratch for stage in on_rows), default=None)
        return Usage(
            found.peak() + self._batch_bytes, temporaries if with_temporaries else None, {}
        )

    def decide(self, room: Room, asks_xla: bool = True) -> Decision:
        """Returns the fastest choice that fits `room`, or else the leanest.

        It returns at once if one of the room's savings is needed, since the step must then be
        traced again.
        """
        first = self._choices.first
        if room.limit is None:
            return Decision(first)
        spare = [room.limit - room.resident + s.bytes for s in (Saving(0, 1), *room.savings)]
        usage_of = self.measured if asks_xla else self.estimated
        refused: set[tuple[Choice, int]] = set()
        scales = self._draft.on_rows(1) if asks_xla else {}
        for attempt in range(_MOST_TRIES):
            found: tuple[Choice, int] | None = first, 0
            hopes = self._draft.on_rows(_HOPEFUL) if asks_xla else {}
            if attempt or self._excess(first, spare[0], hopes) > 0:
                found = self._fastest(room, spare, scales, refused)
            if found is None:
                break
            choice, saving = found
            is_sure = self._margin(room) * self.estimated(choice).peak <= spare[saving]
            # A GPU's compiler may cast all weights at the start of each micro-batch.
            is_sure &= not (choice.rows and self._draft.lanes.are_on_gpus)
            if is_sure or saving:
                return Decision(choice, saving)
            if (usage := usage_of(choice)).peak <= spare[saving]:
                return self._bettered(Decision(choice, saving, usage), spare[0], refused)
            refused.add(found)
            scales |= usage.scales
        choice, saving = self._leanest(room)
        if saving:
            return Decision(choice, saving)
        if choice.rows and self._draft.lanes.are_on_gpus and usage_of(choice).peak > spare[0]:
            undivided = self._choices.leanest(may_divide=False)
            choice = min(choice, undivided, key=lambda one: usage_of(one).peak)
        usage = usage_of(choice)
        return self._bettered(Decision(choice, 0, usage, usage.peak <= spare[0]), spare[0], refused)

    def _bettered(self, known: Decision, spare: int, refused: set[tuple[Choice, int]]) -> Decision:
        """Tries one faster plan, if XLA's figures for `known` show that estimates are high."""
        if not (self._draft.lanes.are_on_gpus and known.fits and known.usage):
            return known
        scales = self._draft.on_rows(1) | dict(known.usage.scales)
        faster, _ = self._fastest(Room(0), [spare], scales, refused) or (known.choice, 0)
        before, after = (self._choices.footprint(one).cost for one in (known.choice, faster))
        if _WORTH_A_TRY * after < before and (usage := self.measured(faster)).peak <= spare:
            return Decision(faster, 0, usage)
        return known

    @property
    def knows_all_sizes(self) -> bool:
        """Returns whether the size of every activation follows from the batch's shape."""
        on_rows = (task for task in self._draft.tasks if task.group in self._draft.groups_on_rows)
        made = (item for task in on_rows for item in task.outputs if item.from_batch)
        return all(tasks.are_exact(item.dims) for item in made)

    def obstacles(self, choice: Choice) -> list[str]:
        """Says which savings the step does not allow, given its leanest choice."""
        choices, found = self._choices, self._obstacles
        lines = found.to_tiles(choices.tasks(choice), choices.footprint(choice).peak())
        if choice.rows is not None:
            return lines
        return [*lines, *found.to_micro_batches(choices.micro_batches, choices.allow_micro_batches)]

    @functools.cached_property
    def unbounded(self) -> list[str]:
        """Names the operations whose results may be larger than any plan has counted."""
        return self._obstacles.of_unbounded_sizes()

    @functools.cached_property
    def _obstacles(self) -> Obstacles:
        return Obstacles(self._draft, self._trace.recording.layer_scopes)

    def describe(self, choice: Choice) -> MemoryPlan:
        draft, listed = self._draft, self._choices.tasks(choice)
        if listed is draft.tasks:
            return MemoryPlan({}, 1, 0.0, 1.0)
        tiles: dict[str, int] = {}
        micro_batches, scopes = 1, self._trace.recording.layer_scopes
        for loop in filter(None, (task.loop for task in tasks.all_tasks(listed))):
            if loop.is_micro_batch:
                micro_batches = sizes.estimate(loop.count)
                continue
            inside = ((task.outputs[0].count, task.node.op) for task in loop.body if task.node)
            op = max(inside, key=lambda pair: pair[0])[1]
            tiles[findings.layer_of(op, scopes) or op.type] = sizes.estimate(loop.count)
        again = {task.node for task in tasks.all_tasks(listed) if task.is_recomputed}
        last = max((i for i, task in enumerate(draft.tasks) if task.is_backward), default=0)
        forward = {t.node: _work(t) for t in draft.tasks[:last] if not t.is_backward}
        share = sum(forward.get(node, 0) for node in again) / max(sum(forward.values()), 1)
        plain = footprint(draft.tasks, draft.results, draft.lanes)
        return MemoryPlan(
            tiles, micro_batches, share, self._choices.footprint(choice).cost / plain.cost
        )

    @property
    def _batch_bytes(self) -> int:
        return sum(item.bytes for item in self._draft.inputs)

    def _leanest(self, room: Room) -> tuple[Choice, int]:
        options = {}
        for index, saving in enumerate((Saving(0, 1), *room.savings)):
            choice = self._choices.leanest(saving.allows_micro_batches)
            options[choice, index] = self._excess(choice, saving.bytes, self._draft.on_rows(1))
        return min(options, key=options.__getitem__)

    def _margin(self, room: Room) -> float:
        if not room.is_asked_for:
            return _MARGIN_ON_DEVICES
        nodes = self._draft.schedule.flow.all_nodes()
        return _MARGIN_WITH_LOOPS if any(n.type in op_facts.LOOPS for n in nodes) else _MARGIN

    def _excess(self, choice: Choice, spare: int, scales: Mapping[int, float]) -> int:
        return self._choices.footprint(choice).peak(scales) + self._batch_bytes - spare

    def _fastest(
        self,
        room: Room,
        spare: list[int],
        scales: Mapping[int, float],
        refused: set[tuple[Choice, int]],
    ) -> tuple[Choice, int] | None:
        best, least = None, math.inf
        for index, saving in enumerate((Saving(0, 1), *room.savings)):

            def excess(choice: Choice, index: int = index) -> float:
                estimate = self._excess(choice, spare[index], scales)
                return max(estimate, 1) if (choice, index) in refused else estimate

            most_cost, may_divide = least / saving.cost, saving.allows_micro_batches
            if spare[index] > 0 and (
                choice := self._choices.fastest(excess, most_cost, may_divide)
            ):
                best, least = (choice, index), self._choices.footprint(choice).cost * saving.cost
        return best

    def _write(self, choice: Choice) -> tuple[Plan, Mapping[int, Item], dict[tf.Operation, int]]:
        return blocks.planned(self._draft, self._choices.tasks(choice), self._plain)

    def _measured(self, choice: Choice) -> Usage:
        """Compiles the regions that work on the batch, and any other that might be the peak."""
        plan, items, groups = self.written(choice)
        estimate, draft = self._choices.footprint(choice), self._draft
        stages, ends, on_rows = dict(estimate.stages), last_uses(plan), draft.groups_on_rows
        by_group: dict[int, list[Region | Control]] = {}
        for step in (step for step in plan.steps if isinstance(step, Region | Control)):
            nodes = step.nodes if isinstance(step, Region) else [step.node]
            by_group.setdefault(max(groups[node.op] for node in nodes), []).append(step)
        temporaries, scales = [], {}
        for group in sorted(by_group.keys() & stages.keys(), key=lambda one: one not in on_rows):
            steps, stage = by_group[group], stages[group]
            regions = [s for s in steps if isinstance(s, Region) and s.lane is Lane.XLA]
            is_small = _MARGIN * sum(stage) <= max(map(sum, stages.values()))
            if not regions or (group not in on_rows and is_small):
                continue
            live: dict[int, Item] = {}
            try:
                most = measuring.peak_of(steps, ends, live, items, self._measure)
            except measuring.Unmeasurable:
                continue
            scratch = most - sum(item.bytes for item in live.values())
            buffers = sum(len(region.outputs) + len(region.writes) + 1 for region in regions)
            padding = buffers * _GPU_ALIGNMENT if draft.lanes.are_on_gpus else 0
            stages[group] = stage._replace(scratch=scratch + padding)
            if group in on_rows:
                kept = (i for i in live.values() if not all(isinstance(n, int) for n in i.dims))
                temporaries.append(scratch + stage.held + sum(item.bytes for item in kept))
            scales[group] = scratch / max(stage.scratch, 1)
        peak = max(map(sum, stages.values()), default=0) + self._batch_bytes
        return Usage(peak, max(temporaries, default=None), scales)


def _work(task: Task) -> int:
    is_idle = is_view(task) or task.type == "ReadVariableOp"
    return 0 if is_idle else task.operations + sum(item.bytes for item in task.outputs)
