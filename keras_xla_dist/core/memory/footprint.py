"""Estimates the bytes and the time that a list of tasks takes, as XLA would fuse and run it."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from keras_xla_dist.core.memory.fusion import Cpu, Gpu, is_view
from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.plan.placement import Lane


class Lanes(NamedTuple):
    """Of the schedule's groups."""

    lanes: Sequence[Lane | None]  # None for exchanges.
    open_lane: Lane  # The one whose tasks may be rewritten.
    are_on_gpus: bool = False

    def is_open(self, group: int) -> bool:
        return self.lanes[group] is self.open_lane


class Stage(NamedTuple):
    """The bytes in use while one group runs."""

    held: int  # Made earlier, and still needed.
    scratch: int
    results: int


@dataclasses.dataclass(frozen=True)
class Footprint:
    stages: dict[int, Stage]  # By group.
    cost: float

    @property
    def scratch(self) -> int:
        return max((stage.scratch for stage in self.stages.values()), default=0)

    def peak(self, scales: Mapping[int, float] | None = None) -> int:
        """`scales` correct groups' scratch space, as by what XLA has said of a similar plan."""
        totals = (
            stage.held + int((scales or {}).get(group, 1) * stage.scratch) + stage.results
            for group, stage in self.stages.items()
        )
        return max(totals, default=0)


def footprint(tasks: Sequence[Task], results: Iterable[Item], lanes: Lanes) -> Footprint:
    device = Gpu(tasks) if lanes.are_on_gpus else Cpu(tasks)
    tasks, per_byte, per_kernel = device.tasks, device.per_byte, device.per_kernel
    last_reads = _stored(device, results, lanes)
    stages: dict[int, Stage] = {}
    frees, releases = [0] * (len(tasks) + 1), [0] * (len(tasks) + 1)
    cost, held, released, live, most, made = 0.0, 0, 0, 0, 0, 0
    for index, task in enumerate(tasks):
        stored = [item for item in task.outputs if item in last_reads]
        for item in stored:
            end = last_reads[item]
            if end == len(tasks) or tasks[end].group != task.group:
                made, releases[end] = made + item.bytes, releases[end] + item.bytes
            else:
                live, frees[end] = live + item.bytes, frees[end] + item.bytes
        inside = task.scratch + device.scratch(task)
        if loop := task.loop:
            body = footprint(loop.body, loop.results, lanes)
            inside += body.peak() - sum(item.bytes for item in loop.continued)
            joined = 3 * per_byte * sum(i.bytes for i in loop.results if i not in loop.continued)
            cost += sizes.estimate(loop.count) * (body.cost + joined + per_kernel)
        elif stored or (not task.outputs and task.inputs):
            cost += device.cost(task, sum(item.bytes for item in stored) + 4 * inside, last_reads)
        reused = frees[index] if task.type in device.fused else 0
        most = max(most, live + inside - reused)
        live, released = live - frees[index], released + releases[index]
        if index + 1 == len(tasks) or tasks[index + 1].group != task.group:
            stages[task.group] = Stage(held, most, made)
            if lanes.lanes[task.group] is None and lanes.are_on_gpus:
                # Collectives run one at a time, and each frees its input when it ends.
                own = (one for one in tasks if one.group == task.group)
                largest = max((item.bytes for one in own for item in one.outputs), default=0)
                stages[task.group] = Stage(held, 0, min(made, max(made - released, 0) + largest))
            held, released, most, made = held + made - released, 0, 0, 0
    return Footprint(stages, cost)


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
            is_fused = fuses and task.type in device.fused and not is_needed
            if is_fused and tasks[last].group == task.group:
                is_needed = first != last and not device.repeats(task)
            else:
                is_needed = True
            if is_needed:
                pairs = (
                    ()
                    if fuses and device.is_in_place(task)
                    else zip(task.outputs, known, strict=True)
                )
                stored.update((item, k[1]) for item, k in pairs)
                first = last = index
            read = first, last, not (fuses and task.type in device.read_fused)
            passed = [(item, read) for item in task.inputs]
        for item, new in passed:
            old = reads.get(item, new)
            reads[item] = min(old[0], new[0]), max(old[1], new[1]), old[2] or new[2]
    return stored
