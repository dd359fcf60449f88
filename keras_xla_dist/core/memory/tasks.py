"""Represents a step as a list of tasks with sizes, which is cheap to rewrite and to price.

A `Task` stands for an operation, and an `Item` for a tensor. Only the list that the planner chooses
is turned into TensorFlow operations.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph.flow import Node
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.rules import SIGNATURES
from keras_xla_dist.core.partition.rules.table import broadcast
from keras_xla_dist.core.partition.signatures import Signature
from keras_xla_dist.core.partition.sizes import Formula, Size
from keras_xla_dist.core.partition.values import LOCAL, NoRule, Shape, Value

T = TypeVar("T")
# Computes a size, as int32, in the graph under construction.
Sizer = Callable[[Size], tf.Tensor]
# Adds a task's operations to that graph, given its inputs, and returns its outputs.
Make = Callable[["Task", list[tf.Tensor], Sizer], Sequence[tf.Tensor]]


class Measured(sizes.Unknown):
    """Stands for a size that follows from the step's inputs, the only kind a graph can compute."""

    def __init__(self, make: Callable[[Sizer], tf.Tensor], typical: int, least: int) -> None:
        super().__init__(_not_here, typical, least)
        self.make = make


class OfTheData(sizes.Unknown):
    """Stands for a size that `node` takes from the data. `typical` is a bound or a guess."""

    def __init__(self, typical: int, node: Node, is_bound: bool) -> None:
        super().__init__(_not_here, typical, 0)
        self.node, self.is_bound = node, is_bound


def bounded(most: int, node: Node, is_bound: bool = True) -> Formula:
    return Formula({(OfTheData(most, node, is_bound),): 1})


def measured(make: Callable[[Sizer], tf.Tensor], typical: int, least: int = 0) -> Formula:
    return Formula({(Measured(make, typical, least),): 1})


def guessed(typical: int) -> Formula:
    return sizes.unknown(_not_here, typical, 0)


def are_exact(shape: Iterable[Size]) -> bool:
    """Returns whether a graph can compute all these sizes, so that none is a bound or a guess."""
    formulas = (size for size in shape if isinstance(size, Formula))
    return all(isinstance(one, Measured) for size in formulas for one in sizes.unknowns(size))


def _not_here() -> tf.Tensor:
    raise AssertionError("This size cannot be computed.")


@dataclasses.dataclass(eq=False)
class Item:
    """An item stands for a tensor. One with `entries` needs no task: any graph can compute it."""

    dims: Shape
    dtype: tf.DType
    tensor: tf.Tensor | None = None  # None if the tensor is yet to be made.
    entries: np.ndarray | None = None
    from_batch: bool = False
    from_variables: bool = False
    # Whether it is compared with another activation, such as its own maximum. It must then not be
    # recomputed, since it might round differently.
    is_compared: bool = False
    weight: Hashable = None  # For a gathered weight, a key that all stages' copies share.

    @functools.cached_property
    def count(self) -> int:
        """Returns the number of elements, in the batch that is planned for."""
        count = 1
        for size in self.dims:
            count *= size if isinstance(size, int) else max(sizes.estimate(size), 0)
        return count

    @functools.cached_property
    def bytes(self) -> int:
        return 0 if self.dtype in (tf.resource, tf.variant) else self.count * (self.dtype.size or 8)

    def like(self, dims: Sequence[Size] | None = None) -> "Item":
        own = self.dims if dims is None else tuple(dims)
        facts = self.from_batch, self.from_variables, self.is_compared
        return Item(own, self.dtype, None, None, *facts)


@dataclasses.dataclass(eq=False)
class Task:
    """A task stands for an operation of the flow, a copy of one, or something that `make` adds."""

    type: str
    inputs: Sequence[Item]
    outputs: Sequence[Item]
    group: int  # The index of its group in the schedule.
    node: Node | None = None
    make: Make | None = None  # None if the flow has it already.
    is_free: bool = True  # Whether it may be moved, repeated or dropped.
    is_backward: bool = False
    block: int | None = None  # The number of the step's own `recompute_grad` block that it is in.
    is_recomputed: bool = False
    has_any_start: bool = False  # Whether it takes a tile whose start may come from another region.
    operations: int = 0  # The arithmetic operations of a product. Other tasks are priced by bytes.
    scratch: int = 0  # Bytes that it needs inside, as a branch does.
    loop: "Loop | None" = None

    @functools.cached_property
    def signature(self) -> Signature | None:
        if self.type == "Mask":
            labels = [broadcast(item.dims) for item in self.inputs]
            return Signature(labels, labels[1:])
        if self.node is None or self.type not in SIGNATURES:
            return None
        return described(SIGNATURES[self.type], self.node.op, self.inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` on one part of an axis after another."""

    extent: Size
    size: Size  # The length of a tile.
    count: Size
    start: Item
    repeated: Item  # How many of the tile's first entries the previous tile had too.
    body: Sequence[Task]
    results: Sequence[Item]  # The body's item for each output of the loop's task.
    forms: Sequence[Any]  # How each of those is joined to the other tiles'.
    walk: Any  # A `loops.Walk`.
    is_micro_batch: bool = False

    @functools.cached_property
    def continued(self) -> set[Item]:
        """Returns the sums that an inner loop adds to directly, with no accumulator of its own."""

        def sums(items: Sequence[Item], loop: Loop) -> set[Item]:
            return {item for item, form in zip(items, loop.forms, strict=True) if form == "sum"}

        inner = (item for task in self.body if task.loop for item in sums(task.outputs, task.loop))
        read = (item for task in self.body if task.type != "Token" for item in task.inputs)
        return sums(self.results, self).intersection(inner).difference(read)


class Graph:
    """Indexes which task makes and which tasks read each item. `tasks` are in running order."""

    def __init__(self, tasks: Sequence[Task], results: Iterable[Item]) -> None:
        self.tasks, self.results = tasks, set(results)
        self.place = {task: index for index, task in enumerate(tasks)}
        self.maker = {item: task for task in tasks for item in task.outputs}
        self.users: dict[Item, list[Task]] = {}
        for task in tasks:
            for item in task.inputs:
                self.users.setdefault(item, []).append(task)


def described(
    function: Callable[[Any, tf.Operation, list[Value]], T], op: tf.Operation, items: Iterable[Item]
) -> T | None:
    """Applies one of the partitioner's functions to items, or returns None if it has no rule.

    The items pass as a replica's local values, for which those functions need no builder.
    """
    values = [Value(_not_here, LOCAL, i.dims, i.dtype, entries=i.entries) for i in items]
    try:
        return function(None, op, values)
    except NoRule:
        return None


def pruned(tasks: Sequence[Task], results: Iterable[Item]) -> list[Task]:
    """Returns the tasks without those that neither lead to `results` nor have an effect."""
    needed, kept = set(results), []
    for task in reversed(tasks):
        if not task.is_free or not needed.isdisjoint(task.outputs):
            needed.update(task.inputs)
            kept.append(task)
    return kept[::-1]


def masking(flags: Item, item: Item, model: Task) -> Task:
    """Returns a task that passes `item` on where `flags` hold, and zero elsewhere."""

    def make(task: Task, inputs: list[tf.Tensor], sizer: Sizer) -> list[tf.Tensor]:
        zero = tf.zeros((), item.dtype)
        return [tf.raw_ops.SelectV2(condition=inputs[0], t=inputs[1], e=zero)]

    return Task(
        "Mask",
        [flags, item],
        [item.like()],
        model.group,
        make=make,
        is_backward=model.is_backward,
        block=model.block,
        is_recomputed=model.is_recomputed,
    )


def true_after(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns a true scalar that depends on `tensors` in a way that no compiler sees through.

    It serves as a barrier, since XLA's own is lost on CPUs.
    """
    firsts = [tf.cast(tf.reshape(tensor, [-1])[:1], tf.float32) for tensor in tensors]
    joined = tf.concat([*firsts, [0.0]], 0)
    return ~tf.reduce_any((joined < -1) & (joined > 1))


def all_tasks(tasks: Sequence[Task]) -> Iterable[Task]:
    for task in tasks:
        yield task
        yield from all_tasks(task.loop.body) if task.loop else ()
