"""Estimates the bytes and the time that a list of tasks takes, as XLA would fuse and run it.

It finds the tensors that fusion leaves in memory, and then walks through the tasks in order,
keeping count of the live bytes and adding up the cost of the kernels.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from keras_xla_dist.core.memory.fusion import Cpu, Gpu, is_view
from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.plan.placement import Lane

_FEWEST_REDONE = 2**14  # The fewest elements of a result that a later region computes again.


class Lanes(NamedTuple):
    """Holds the lane of each group of the schedule, which says whether XLA compiles the group."""

    lanes: Sequence[Lane | None]  # None for exchanges.
    open_lane: Lane  # The lane whose tasks may be rewritten.
    are_on_gpus: bool = False

    def is_open(self, group: int) -> bool:
        """Returns whether the tasks of a group may be rewritten."""
        return self.lanes[group] is self.open_lane


class Stage(NamedTuple):
    """Holds the bytes in use while one group runs."""

    held: int  # Made earlier, and still needed.
    scratch: int
    results: int


@dataclasses.dataclass(frozen=True)
class Footprint:
    """A footprint is the estimated memory of each group, and the estimated time of all groups."""

    stages: dict[int, Stage]  # By group.
    cost: float

    @property
    def scratch(self) -> int:
        return max((stage.scratch for stage in self.stages.values()), default=0)

    def peak(self, scales: Mapping[int, float] | None = None) -> int:
        """Returns the most bytes in use at any time.

        `scales` corrects each group's scratch space, for example by what XLA has reported for a
        similar plan.
        """
        totals = (
            stage.held + int((scales or {}).get(group, 1) * stage.scratch) + stage.results
            for group, stage in self.stages.items()
        )
        return max(totals, default=0)


def footprint(
    tasks: Sequence[Task], results: Iterable[Item], lanes: Lanes, is_body: bool = False
) -> Footprint:
    stages, costs = _simulated(tasks, results, lanes, is_body)
    return Footprint(stages, sum(costs.values()))


def kernels_of(tasks: Sequence[Task], results: Iterable[Item], lanes: Lanes) -> dict[Task, float]:
    """Returns the cost of each task that is not fused into its readers."""
    return _simulated(tasks, results, lanes, is_body=False)[1]


def _simulated(
    tasks: Sequence[Task], results: Iterable[Item], lanes: Lanes, is_body: bool
) -> tuple[dict[int, Stage], dict[Task, float]]:
    device = Gpu(tasks) if lanes.are_on_gpus else Cpu(tasks)
    tasks, per_byte, per_kernel = device.tasks, device.per_byte, device.per_kernel
    last_reads = _stored(device, results, lanes)
    stages: dict[int, Stage] = {}
    frees, large_frees, releases = ([0] * (len(tasks) + 1) for _ in range(3))
    costs: dict[Task, float] = {}
    held, released = 0, 0
    for group, pairs in itertools.groupby(enumerate(tasks), lambda pair: pair[1].group):
        own = list(pairs)
        made = [item for _, task in own for item in task.outputs if item in last_reads]
        lasting = {item for item in made if last_reads[item] > own[-1][0]}
        # On a GPU, a temporary lies in the memory of a result that is not yet written, if it fits.
        is_lent = lanes.are_on_gpus and lanes.lanes[group] is Lane.XLA and not is_body
        room = max((item.bytes for item in lasting), default=0) if is_lent else 0
        live, large, most, unwritten = 0, 0, 0, (total := sum(item.bytes for item in lasting))
        for index, task in own:
            stored = [item for item in task.outputs if item in last_reads]
            for item in stored:
                end, size = last_reads[item], item.bytes
                if item in lasting:
                    unwritten, releases[end] = unwritten - size, releases[end] + size
                    continue
                live, frees[end] = live + size, frees[end] + size
                if size > room:
                    large, large_frees[end] = large + size, large_frees[end] + size
            inside = task.scratch + device.scratch(task)
            if loop := task.loop:
                # A GPU joins each result with those of earlier trips as soon as it is made.
                kept = loop.continued if lanes.are_on_gpus else loop.results
                body = footprint(loop.body, kept, lanes, is_body=True)
                inside += body.peak() - sum(item.bytes for item in loop.continued)
                joined = sum(item.bytes for item in loop.results if item not in loop.continued)
                costs[task] = sizes.estimate(loop.count) * (
                    body.cost + 3 * per_byte * joined + per_kernel
                )
            elif stored or (not task.outputs and task.inputs):
                written = sum(item.bytes for item in stored) + 4 * inside
                costs[task] = device.cost(task, written, last_reads)
            after = live - frees[index], large - large_frees[index]
            now, large_now = after if device.reuses(task) else (live, large)
            most = max(most, large_now + inside * (inside > room), now + inside - unwritten)
            (live, large), released = after, released + releases[index]
        stages[group] = Stage(held, most, total)
        if lanes.lanes[group] is None and lanes.are_on_gpus:
            # Collectives run one at a time, and each frees its input when it ends.
            largest = max((item.bytes for _, task in own for item in task.outputs), default=0)
            stages[group] = Stage(held, 0, min(total, max(total - released, 0) + largest))
        held, released = held + total - released, 0
    return stages, costs


def is_redone_later(task: Task) -> bool:
    """Returns whether a later region computes a fused task again, in place of being handed it."""
    result = task.outputs[0]
    # A weight, or a rounding that a comparison relies on, must not outlive its own region.
    keeps_weight = any(not item.from_batch and item.count > result.count for item in task.inputs)
    is_activation = task.is_free and result.from_batch and not result.is_compared
    return is_activation and result.count >= _FEWEST_REDONE and not keeps_weight


def _stored(device: Cpu, results: Iterable[Item], lanes: Lanes) -> dict[Item, int]:
    """Returns the items that take memory, each with the place of the last task that reads it."""
    tasks = device.tasks
    # The first and the last kernel that read an item, and whether one needs it in memory.
    reads = dict.fromkeys(results, (len(tasks), len(tasks), True))
    stored: dict[Item, int] = {}
    for index in reversed(range(len(tasks))):
        task = tasks[index]
        if task.type == "ReadVariableOp":
            continue
        fuses = lanes.lanes[task.group] is Lane.XLA
        known = [reads.get(item, (index, index, False)) for item in task.outputs]
        if is_view(task):
            passed = list(zip(task.inputs, known, strict=False))
        else:
            first, last = min(known, default=(index,))[0], max((k[1] for k in known), default=index)
            is_needed = any(k[2] for k in known) or last == len(tasks)
            is_needed |= any(item.is_compared for item in task.outputs)
            is_fused = fuses and task.type in device.fused and not is_needed
            if is_fused and (tasks[last].group == task.group or is_redone_later(task)):
                is_needed = first != last and not device.repeats(task)
            else:
                is_needed = True
            if is_needed:
                if not (fuses and device.is_in_place(task)):
                    stored.update((item, k[1]) for item, k in zip(task.outputs, known, strict=True))
                first = last = index
            read = first, last, not (fuses and task.type in device.read_fused)
            passed = [(item, read) for item in task.inputs]
        for item, new in passed:
            old = reads.get(item, new)
            reads[item] = min(old[0], new[0]), max(old[1], new[1]), old[2] or new[2]
    return stored
