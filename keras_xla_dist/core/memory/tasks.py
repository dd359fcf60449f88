"""A step as a list of tasks with sizes, which is cheap to rewrite and to price.

Only the list that the planner chooses is turned into operations.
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
    """A size that follows from the step's inputs. No graph can compute any other unknown."""

    def __init__(self, make: Callable[[Sizer], tf.Tensor], typical: int, least: int) -> None:
        super().__init__(_not_here, typical, least)
        self.make = make


class OfTheData(sizes.Unknown):
    """A size that `node` takes from a batch's values. Its `typical` is a bound, or else a guess."""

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
    formulas = (size for size in shape if isinstance(size, Formula))
    return all(isinstance(one, Measured) for size in formulas for one in sizes.unknowns(size))


def _not_here() -> tf.Tensor:
    raise AssertionError("This size cannot be computed.")


@dataclasses.dataclass(eq=False)
class Item:
    """A tensor. One with `entries` needs no task: any graph can compute it."""

    dims: Shape
    dtype: tf.DType
    tensor: tf.Tensor | None = None  # Unless it is yet to be made.
    entries: np.ndarray | None = None
    from_batch: bool = False
    from_variables: bool = False
    # With another activation, as with its own maximum. Computed again, it may round differently.
    is_compared: bool = False
    weight: Hashable = None  # Of a gathered weight: equal for the copies that the stages have.

    @functools.cached_property
    def count(self) -> int:
        """Of its elements, in the batch that is planned for."""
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
    """An operation of the flow, a copy of one, or something that `make` adds."""

    type: str
    inputs: Sequence[Item]
    outputs: Sequence[Item]
    group: int  # Of the schedule.
    node: Node | None = None
    make: Make | None = None  # None if the flow has it already.
    is_free: bool = True  # Whether it may be moved, repeated or dropped.
    is_backward: bool = False
    block: int | None = None  # Of the step's own `recompute_grad`.
    is_recomputed: bool = False
    has_any_start: bool = False  # Of a tile whose start may come from outside its region.
    operations: int = 0  # Of a product. Other arithmetic takes the time of its bytes.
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
    size: Size  # Of a tile.
    count: Size
    start: Item
    repeated: Item  # How many of the tile's first entries the previous tile had too.
    body: Sequence[Task]
    results: Sequence[Item]  # Of the body, for each output of the loop's task.
    forms: Sequence[Any]  # How each of those is joined to the other tiles'.
    walk: Any  # A `loops.Walk`.
    is_micro_batch: bool = False

    @functools.cached_property
    def continued(self) -> set[Item]:
        """The sums that a loop in the body adds to directly, with no accumulator of its own."""

        def sums(items: Sequence[Item], loop: Loop) -> set[Item]:
            return {item for item, form in zip(items, loop.forms, strict=True) if form == "sum"}

        inner = (item for task in self.body if task.loop for item in sums(task.outputs, task.loop))
        read = (item for task in self.body if task.type != "Token" for item in task.inputs)
        return sums(self.results, self).intersection(inner).difference(read)


class Graph:
    """Who makes and who reads each item of some tasks, which are in an order that can run."""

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
    """Asks one of the partitioner's functions, which need no builder for a replica's own values."""
    values = [Value(_not_here, LOCAL, i.dims, i.dtype, entries=i.entries) for i in items]
    try:
        return function(None, op, values)
    except NoRule:
        return None


def pruned(tasks: Sequence[Task], results: Iterable[Item]) -> list[Task]:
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
    """Returns True, in a way that no compiler sees through. XLA's own barrier is lost on CPUs."""
    firsts = [tf.cast(tf.reshape(tensor, [-1])[:1], tf.float32) for tensor in tensors]
    joined = tf.concat([*firsts, [0.0]], 0)
    return ~tf.reduce_any((joined < -1) & (joined > 1))


def all_tasks(tasks: Sequence[Task]) -> Iterable[Task]:
    for task in tasks:
        yield task
        yield from all_tasks(task.loop.body) if task.loop else ()
