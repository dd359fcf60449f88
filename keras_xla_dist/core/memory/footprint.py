"""Estimates the bytes and the time that a list of tasks takes, as XLA would fuse and run it."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.rules import SIGNATURES
from keras_xla_dist.core.partition.rules.arithmetic import elementwise
from keras_xla_dist.core.plan.placement import Lane

_VIEWS = frozenset("Bitcast ExpandDims Identity IdentityN Reshape Squeeze".split())
# XLA computes these inside whatever reads them...
_FUSED = frozenset(
    [op_type for op_type, describe in SIGNATURES.items() if describe is elementwise]
    + """
    BiasAdd BroadcastTo ConcatV2 Fill Flags GatherV2 Mask OneHot Pack Pad Range Select Slice Split
    SplitV StridedSlice StridedSliceGrad Tile TileOf Transpose Unpack
    """.split()
)
# ...and these only if that is one kernel.
_COSTLY = frozenset("Cos DivNoNan Erf Erfc Exp GatherV2 Log Pow RealDiv Rsqrt Sigmoid Tanh".split())
_READ_FUSED = _FUSED | frozenset(
    """
    All Any ArgMax AssignAddVariableOp AssignSubVariableOp AssignVariableOp BiasAddGrad Max Mean Min
    Softmax Sum Token
    """.split()
)
_KEEP_EXPONENTIALS = "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"
# What a byte read or written, and the start of a kernel, cost in arithmetic operations.
_CPU_PRICES, _GPU_PRICES = (3, 50_000), (60, 300_000_000)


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
    last_reads = _stored(tasks, results, lanes)
    per_byte, per_kernel = _GPU_PRICES if lanes.are_on_gpus else _CPU_PRICES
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
        inside = task.scratch + (task.inputs[0].bytes if task.type in _KEEP_EXPONENTIALS else 0)
        if loop := task.loop:
            body = footprint(loop.body, loop.results, lanes)
            inside += body.peak() - sum(item.bytes for item in loop.continued)
            joined = 3 * per_byte * sum(i.bytes for i in loop.results if i not in loop.continued)
            cost += sizes.estimate(loop.count) * (body.cost + joined + per_kernel)
        elif stored or (not task.outputs and task.inputs):
            moved = sum(item.bytes for item in (*task.inputs, *stored)) + 4 * inside
            cost += task.operations + per_byte * moved + per_kernel
        reused = frees[index] if task.type in _FUSED else 0
        most = max(most, live + inside - reused)
        live, released = live - frees[index], released + releases[index]
        if index + 1 == len(tasks) or tasks[index + 1].group != task.group:
            stages[task.group] = Stage(held, most, made)
            held, released, most, made = held + made - released, 0, 0, 0
    return Footprint(stages, cost)


def is_flip(task: Task) -> bool:
    """Whether it transposes a matrix of weights, which XLA leaves to the product that reads it."""
    is_transpose = task.type == "Transpose" and task.is_free
    return is_transpose and len(task.inputs[0].dims) == 2 and not task.inputs[0].from_batch


def is_view(task: Task) -> bool:
    if task.type == "Transpose" and (order := task.inputs[1].entries) is not None:
        return is_flip(task) or order.tolist() == list(range(order.size))
    mark = task.node and task.node.exchange
    return task.type in _VIEWS and (not mark or mark.kind == "blocks")


def _stored(tasks: Sequence[Task], results: Iterable[Item], lanes: Lanes) -> dict[Item, int]:
    """Returns the items that take memory, each with the place of the last task that reads it."""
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
            if fuses and task.type in _FUSED and not is_needed and tasks[last].group == task.group:
                is_needed = first != last and not _is_cheap_to_repeat(task)
            else:
                is_needed = True
            if is_needed:
                stored.update((item, k[1]) for item, k in zip(task.outputs, known, strict=True))
                first = last = index
            read = first, last, not (fuses and task.type in _READ_FUSED)
            passed = [(item, read) for item in task.inputs]
        for item, new in passed:
            old = reads.get(item, new)
            reads[item] = min(old[0], new[0]), max(old[1], new[1]), old[2] or new[2]
    return stored


def _is_cheap_to_repeat(task: Task) -> bool:
    size = sum(item.count for item in task.outputs)
    return task.type not in _COSTLY and sum(item.count >= size for item in task.inputs) <= 1
