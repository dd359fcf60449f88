"""Builds the loop that runs some tasks tile by tile.

It must be a real loop: unrolled, XLA's fusion and scheduling could make the tiles whole again.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph import copying, op_facts
from keras_xla_dist.core.memory import cuts, tasks
from keras_xla_dist.core.memory.cuts import Cut, Division, Form
from keras_xla_dist.core.memory.tasks import Item, Loop, Make, Sizer, Task
from keras_xla_dist.core.partition import filler, folding, sizes
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import Shape


class Writer(Protocol):
    """A writer adds tasks' operations to a graph: the step's own, or a loop's body."""

    sizer: Sizer
    begun: Mapping[Item, tf.Tensor]  # What an enclosing loop has added to these sums so far.

    def tensor(self, item: Item) -> tf.Tensor: ...

    def run(self, task: Task) -> Sequence[tf.Tensor]: ...

    def give(self, item: Item, tensor: tf.Tensor) -> None: ...

    def inside(self, begun: Mapping[Item, tf.Tensor]) -> "Writer": ...


class Walk(Protocol):
    """A walk defines how a loop goes through its axis. A `place` is the loop's position."""

    is_even: bool  # Whether all parts have one shape.

    def start(self, loop: Loop, scope: Writer) -> list[tf.Tensor]: ...

    def goes_on(self, loop: Loop, place: list[tf.Tensor]) -> tf.Tensor: ...

    def enter(self, loop: Loop, place: list[tf.Tensor], body: Writer) -> list[tf.Tensor]:
        """Gives the body the loop's `start` and `repeated`, and returns the next place."""

    def buffer(self, loop: Loop, item: Item, cut: Cut) -> Shape:
        """Returns the shape in which the parts of `item` are collected."""

    def put(
        self, loop: Loop, buffer: tf.Tensor, part: tf.Tensor, shape: Shape, body: Writer
    ) -> tf.Tensor: ...

    def whole(self, loop: Loop, buffer: tf.Tensor, shape: Shape, sizer: Sizer) -> tf.Tensor:
        """Returns the elements of a full buffer, in the order of the whole."""


_JOINS = {
    "sum": tf.add,
    "mean": tf.add,
    "max": tf.maximum,
    "min": tf.minimum,
    "any": tf.logical_or,
    "all": tf.logical_and,
}


def loop_of(
    divisions: Mapping[Task, Division],
    outputs: Sequence[Item],
    extent: Size,
    most: int,
    group: int,
) -> Task:
    """Returns a task that makes `outputs` from `divisions`, in tiles of at most `most`."""
    return Body(extent, most, group).loop(divisions, outputs, _Tiles())


def copy_of(task: Task, inputs: Sequence[Item], outputs: Sequence[Item], **more: Any) -> Task:
    changes = task.signature.changes if task.type == "Squeeze" and task.signature else None

    def make(copy: Task, tensors: list[tf.Tensor], sizer: Sizer) -> Sequence[tf.Tensor]:
        assert task.node is not None
        if task.type == "SparseSoftmaxCrossEntropyWithLogits":
            return _cross_entropy(*tensors)
        return copying.copy_op(task.node.op, tensors, changes).outputs

    return dataclasses.replace(task, inputs=inputs, outputs=outputs, make=task.make or make, **more)


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """Returns the sparse cross-entropy and its gradient, by looking up the label's logit.

    XLA's own version makes one more tensor of the logits' size to find that logit.
    """
    precise = logits if logits.dtype == tf.float64 else tf.cast(logits, tf.float32)
    largest = tf.reduce_max(precise, 1, keepdims=True)
    powers = tf.exp(precise - largest)
    total, labels = tf.reduce_sum(powers, 1, keepdims=True), labels[:, None]
    loss = tf.math.log(total) - (tf.gather(precise, labels, batch_dims=1) - largest)
    is_label = tf.equal(tf.range(tf.shape(logits, labels.dtype)[1]), labels)
    gradient = powers / total - tf.cast(is_label, precise.dtype)
    return [tf.cast(loss[:, 0], logits.dtype), tf.cast(gradient, logits.dtype)]


class Body:
    """Builds a loop's body, by turning tasks on whole tensors into tasks on one tile."""

    def __init__(self, extent: Size, most: int, group: int) -> None:
        self.extent, self.group = extent, group
        count = -(-sizes.estimate(extent) // most)
        self.count: Size = count
        self.size: Size = (size := -(-sizes.estimate(extent) // count))
        if not isinstance(extent, int):  # A smaller batch has fewer tiles, or smaller ones.
            self.count = tasks.measured(lambda n: tf.maximum(-(-n(extent) // size), 1), count, 1)
            self.size = tasks.measured(lambda n: -(-n(extent) // n(self.count)), size, 1)
        self.start, self.repeated = Item((), tf.int32), Item((), tf.int32)
        self.tasks: list[Task] = []
        self.forms: dict[Item, Form] = {}  # The form of each item that the body computes.
        self.parts: dict[tuple[Item, Form], Item] = {}
        self._flags: dict[Hashable, Item] = {}

    def loop(self, divisions: Mapping[Task, Division], outputs: Sequence[Item], walk: Walk) -> Task:
        for task, division in divisions.items():
            self.add(task, division)
        forms = [self.forms[item] for item in outputs]
        results = list(map(self.result, outputs, forms))
        own = self.start, self.repeated
        loop = Loop(self.extent, self.size, self.count, *own, self.tasks, results, forms, walk)
        made = {*own, *(item for task in self.tasks for item in task.outputs)}
        inputs = dict.fromkeys(i for task in self.tasks for i in task.inputs if i not in made)
        is_backward = any(task.is_backward for task in divisions)
        return Task("Loop", list(inputs), outputs, self.group, is_backward=is_backward, loop=loop)

    def add(self, task: Task, division: Division) -> None:
        inputs = []
        for index, (item, form) in enumerate(zip(task.inputs, division.inputs, strict=True)):
            if (entries := self.entries(task, division, index)) is not None:
                shape = item.entries.shape if item.entries is not None else (len(entries),)
                listed = np.array(entries, object).reshape(shape)
                inputs.append(Item(shape, item.dtype, entries=listed))
                continue
            inputs.append(part := self.operand(task, index, form))
            if index == division.masked and isinstance(form, Cut):
                mask = tasks.masking(self.first_time(item, form), part, task)
                self.tasks.append(dataclasses.replace(mask, group=self.group))
                inputs[-1] = mask.outputs[0]
        outputs = []
        for item, form in zip(task.outputs, division.outputs, strict=True):
            outputs.append(item.like(self.dims(item, form)))
            self.forms[item], self.parts[item, form] = form, outputs[-1]
        operations = task.operations
        if any(isinstance(form, Cut) for form in division.inputs):
            operations = operations * sizes.estimate(self.size) // sizes.estimate(self.extent)
        self.tasks.append(copy_of(task, inputs, outputs, group=self.group, operations=operations))

    def entries(self, task: Task, division: Division, index: int) -> list[Size] | None:
        return cuts.tile_entries(task, division, index, self.extent, self.size)

    def dims(self, item: Item, form: Form) -> Shape:
        return form.of(item.dims, self.extent, self.size) if isinstance(form, Cut) else item.dims

    def operand(self, task: Task, index: int, form: Form) -> Item:
        item = task.inputs[index]
        if (item, form) not in self.parts and isinstance(form, Cut):
            self.parts[item, form] = part = item.like(self.dims(item, form))
            make = functools.partial(_take, form, self.extent, self.size)
            self.tasks.append(Task("TileOf", [item, self.start], [part], self.group, make=make))
        return self.parts.get((item, form), item)

    def result(self, item: Item, form: Form) -> Item:
        return self.parts[item, form]

    def first_time(self, item: Item, cut: Cut) -> Item:
        """Returns booleans that broadcast to a tile, and are false where the last one overlaps."""
        last = cut.axis + cut.span - 1
        dims = tuple(n if axis == last else 1 for axis, n in enumerate(self.dims(item, cut)))
        extent, size, count = self.extent, self.size, self.count

        def make(task: Task, inputs: list[tf.Tensor], sizer: Sizer) -> list[tf.Tensor]:
            # The second test is a constant, with which XLA drops the mask.
            is_even = tf.equal(sizer(count * size), sizer(extent))
            is_new = (tf.range(sizer(size)) >= inputs[0]) | is_even
            spread = vector([cut.outer, size, cut.inner(item.dims, extent) or 1], sizer)
            return [tf.reshape(tf.broadcast_to(is_new[:, None], spread), vector(dims, sizer))]

        return self.flags((cut, dims), dims, make)

    def flags(self, key: Hashable, dims: Shape, make: Make) -> Item:
        if key not in self._flags:
            self._flags[key] = flags = Item(dims, tf.bool)
            self.tasks.append(Task("Flags", [self.repeated], [flags], self.group, make=make))
        return self._flags[key]


class _Tiles:
    """Goes along an axis in equal steps. The last tile ends with the axis, and may overlap."""

    is_even = True

    def start(self, loop: Loop, scope: Writer) -> list[tf.Tensor]:
        self._count = scope.sizer(loop.count)
        return [tf.constant(0)]

    def goes_on(self, loop: Loop, place: list[tf.Tensor]) -> tf.Tensor:
        return place[0] < self._count

    def enter(self, loop: Loop, place: list[tf.Tensor], body: Writer) -> list[tf.Tensor]:
        (self._index,) = place
        due = self._index * body.sizer(loop.size)
        body.give(loop.start, start := tf.minimum(due, body.sizer(loop.extent - loop.size)))
        body.give(loop.repeated, due - start)
        return [self._index + 1]

    def buffer(self, loop: Loop, item: Item, cut: Cut) -> Shape:
        before, after = around(item.dims, cut, loop.extent)
        return loop.count, before, loop.size, after

    def put(
        self, loop: Loop, buffer: tf.Tensor, part: tf.Tensor, shape: Shape, body: Writer
    ) -> tf.Tensor:
        tile = tf.reshape(part, vector([1, *shape[1:]], body.sizer))
        return tf.tensor_scatter_nd_update(buffer, [[self._index]], tile)

    def whole(self, loop: Loop, buffer: tf.Tensor, shape: Shape, sizer: Sizer) -> tf.Tensor:
        count, before, size, after = shape
        tiles = tf.transpose(buffer, [1, 0, 2, 3])
        tiles = tf.reshape(tiles, vector([before, count * size, after], sizer))
        spans = [0, (count - 1) * size], [2 * count * size - size - loop.extent, -1]
        pieces = [
            tf.slice(tiles, vector([0, first, 0], sizer), vector([-1, length, -1], sizer))
            for first, length in spans
        ]
        return tf.concat(pieces, 1)


def write_loop(task: Task, scope: Writer) -> tuple[list[tf.Tensor], tf.Operation]:
    """Adds a task's loop to the graph, and returns its results and the loop's own operation."""
    loop = task.loop
    assert loop is not None
    plans, walk = list(zip(task.outputs, loop.results, loop.forms, strict=True)), loop.walk

    def step(place: list[tf.Tensor], so_far: list[tf.Tensor]) -> tuple[list[tf.Tensor], ...]:
        totals = dict(zip(loop.results, so_far, strict=True))
        body = scope.inside({item: totals[item] for item in loop.continued})
        next_place = walk.enter(loop, place, body)
        for inner in loop.body:
            body.run(inner)
        joined = []
        for item, result, form in plans:
            old, new, dims = totals[result], body.tensor(result), _carried(item, form, loop)
            if isinstance(form, Cut):
                new = walk.put(loop, old, new, dims, body)
            elif result not in loop.continued:
                new = _JOINS[form](old, tf.cast(new, old.dtype))
            new.set_shape(old.shape)
            body.give(Item(dims, new.dtype), new)
            joined.append(new)
        return next_place, joined

    # Without this dependency, XLA would fill the buffers of all loops when the step begins.
    given = [item for item in task.inputs if item.from_batch and item.dtype.is_floating]
    is_due = tasks.true_after(list(map(scope.tensor, given)))
    first = [
        scope.begun[item] if item in scope.begun else _blank(item, form, loop, is_due, scope.sizer)
        for item, _, form in plans
    ]
    start = walk.start(loop, scope), first
    last, totals = tf.while_loop(
        lambda place, _: walk.goes_on(loop, place), step, start, parallel_iterations=1, name="tiles"
    )
    for (item, _, form), *ends in zip(plans, first, totals, strict=True):
        for tensor in ends if item not in scope.begun else ():
            scope.give(Item(_carried(item, form, loop), tensor.dtype), tensor)
    return [
        total if item in scope.begun else _finished(total, item, form, loop, scope.sizer)
        for (item, _, form), total in zip(plans, totals, strict=True)
    ], op_facts.behind_identities(last[0]).op


def _carried(item: Item, form: Form, loop: Loop) -> Shape:
    """Returns the shape of what the loop carries from one trip to the next, to make `item`."""
    return loop.walk.buffer(loop, item, form) if isinstance(form, Cut) else item.dims


def _blank(item: Item, form: Any, loop: Loop, is_due: tf.Tensor, sizer: Sizer) -> tf.Tensor:
    value = tf.zeros((), item.dtype) if isinstance(form, Cut) else filler.neutral(item, form)
    if item.dtype in (tf.float16, tf.bfloat16) and form in cuts.MASKED:
        value = tf.cast(value, tf.float32)
    never = ~value if value.dtype == tf.bool else tf.ones_like(value)
    dims = vector(_carried(item, form, loop), sizer)
    return tf.raw_ops.Fill(dims=dims, value=tf.where(is_due, value, never))


def _finished(total: tf.Tensor, item: Item, form: Form, loop: Loop, sizer: Sizer) -> tf.Tensor:
    if form == "mean":
        total *= tf.cast(sizer(loop.size), total.dtype) / tf.cast(sizer(loop.extent), total.dtype)
    if not isinstance(form, Cut):
        return tf.cast(total, item.dtype)
    whole = loop.walk.whole(loop, total, _carried(item, form, loop), sizer)
    return tf.reshape(whole, vector(item.dims, sizer))


def _take(
    cut: Cut, extent: Size, size: Size, task: Task, inputs: list[tf.Tensor], sizer: Sizer
) -> list[tf.Tensor]:
    (whole, start), dims = inputs, task.inputs[0].dims
    if cut.spread:
        dims = (*dims[: cut.axis], *cut.spread, *dims[cut.axis + cut.span :])
        whole = tf.broadcast_to(whole, vector(dims, sizer))
    before, after = around(dims, cut, extent)
    whole = tf.reshape(whole, vector([before, extent, after], sizer))
    if task.has_any_start:  # XLA would compile a slice for each start that it is handed.
        tile = tf.gather(whole, start + tf.range(sizer(size)), axis=1)
    else:
        tile = tf.slice(whole, tf.stack([0, start, 0]), vector([before, size, after], sizer))
    return [tf.reshape(tile, vector(task.outputs[0].dims, sizer))]


def around(dims: Shape, cut: Cut, extent: Size) -> tuple[Size, Size]:
    """Returns the sizes `before` and `after` that reshape a tensor to `(before, extent, after)`."""
    inner = cut.inner(dims, extent)
    assert inner is not None
    later = dims[cut.axis + cut.span :]
    return sizes.product(dims[: cut.axis]) * cut.outer, inner * sizes.product(later)


def vector(dims: Sequence[Any], sizer: Sizer) -> tf.Tensor:
    return folding.tensor_of(folding.as_entries(list(dims)), tf.int32, lambda size, _: sizer(size))
