"""Builds the loop that runs some tasks tile by tile.

It must be a real loop: unrolled, XLA's fusion and scheduling could make the tiles whole again.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph import copying, op_facts
from keras_xla_dist.core.memory import cuts, tasks
from keras_xla_dist.core.memory.cuts import Cut, Division, Form
from keras_xla_dist.core.memory.tasks import Item, Loop, Sizer, Task
from keras_xla_dist.core.partition import filler, folding, sizes
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import Shape


class Scope(Protocol):
    """The graph that a loop is written in."""

    sizer: Sizer
    begun: Mapping[Item, tf.Tensor]  # What a loop around it has added to these sums so far.

    def tensor(self, item: Item) -> tf.Tensor: ...

    def run(self, task: Task) -> Sequence[tf.Tensor]: ...

    def give(self, item: Item, tensor: tf.Tensor) -> None: ...

    def inside(self, begun: Mapping[Item, tf.Tensor]) -> "Scope": ...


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
    body = _Body(extent, most, group)
    for task, division in divisions.items():
        body.add(task, division)
    forms = [body.forms[item] for item in outputs]
    results = [body.parts[pair] for pair in zip(outputs, forms, strict=True)]
    own = body.start, body.repeated
    loop = Loop(extent, body.size, body.count, *own, body.tasks, results, forms)
    made = {*own, *(item for task in body.tasks for item in task.outputs)}
    inputs = dict.fromkeys(i for task in body.tasks for i in task.inputs if i not in made)
    is_backward = any(task.is_backward for task in divisions)
    return Task("Loop", list(inputs), outputs, group, is_backward=is_backward, loop=loop)


def copy_of(task: Task, inputs: Sequence[Item], outputs: Sequence[Item], **more: Any) -> Task:
    changes = task.signature.changes if task.type == "Squeeze" and task.signature else None

    def make(copy: Task, tensors: list[tf.Tensor], sizer: Sizer) -> Sequence[tf.Tensor]:
        assert task.node is not None
        if task.type == "SparseSoftmaxCrossEntropyWithLogits":
            return _cross_entropy(*tensors)
        return copying.copy_op(task.node.op, tensors, changes).outputs

    return dataclasses.replace(task, inputs=inputs, outputs=outputs, make=task.make or make, **more)


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """Looks the label's logit up. XLA's own makes one more tensor of the logits' size for that."""
    precise = logits if logits.dtype == tf.float64 else tf.cast(logits, tf.float32)
    largest = tf.reduce_max(precise, 1, keepdims=True)
    powers = tf.exp(precise - largest)
    total, labels = tf.reduce_sum(powers, 1, keepdims=True), labels[:, None]
    loss = tf.math.log(total) - (tf.gather(precise, labels, batch_dims=1) - largest)
    is_label = tf.equal(tf.range(tf.shape(logits, labels.dtype)[1]), labels)
    gradient = powers / total - tf.cast(is_label, precise.dtype)
    return [tf.cast(loss[:, 0], logits.dtype), tf.cast(gradient, logits.dtype)]


class _Body:
    def __init__(self, extent: Size, most: int, group: int) -> None:
        self._extent, self._group = extent, group
        count = -(-sizes.estimate(extent) // most)
        self.count: Size = count
        self.size: Size = (size := -(-sizes.estimate(extent) // count))
        if not isinstance(extent, int):  # A smaller batch has fewer tiles, or smaller ones.
            self.count = tasks.measured(lambda n: tf.maximum(-(-n(extent) // size), 1), count, 1)
            self.size = tasks.measured(lambda n: -(-n(extent) // n(self.count)), size, 1)
        self.start, self.repeated = Item((), tf.int32), Item((), tf.int32)
        self.tasks: list[Task] = []
        self.forms: dict[Item, Form] = {}  # Of what the body computes.
        self.parts: dict[tuple[Item, Form], Item] = {}
        self._flags: dict[tuple[Cut, Shape], Item] = {}

    def add(self, task: Task, division: Division) -> None:
        inputs = []
        for index, (item, form) in enumerate(zip(task.inputs, division.inputs, strict=True)):
            entries = cuts.tile_entries(task, division, index, self._extent, self.size)
            if entries is not None:
                shape = item.entries.shape if item.entries is not None else (len(entries),)
                listed = np.array(entries, object).reshape(shape)
                inputs.append(Item(shape, item.dtype, entries=listed))
                continue
            inputs.append(part := self._part(item, form))
            if index == division.masked and isinstance(form, Cut):
                mask = tasks.masking(self._first_time(item, form), part, task)
                self.tasks.append(dataclasses.replace(mask, group=self._group))
                inputs[-1] = mask.outputs[0]
        outputs = []
        for item, form in zip(task.outputs, division.outputs, strict=True):
            outputs.append(item.like(self._tile(item, form) if isinstance(form, Cut) else None))
            self.forms[item], self.parts[item, form] = form, outputs[-1]
        operations = task.operations
        if any(isinstance(form, Cut) for form in division.inputs):
            operations = operations * sizes.estimate(self.size) // sizes.estimate(self._extent)
        self.tasks.append(copy_of(task, inputs, outputs, group=self._group, operations=operations))

    def _tile(self, item: Item, cut: Cut) -> Shape:
        return cut.of(item.dims, self._extent, self.size)

    def _part(self, item: Item, form: Form) -> Item:
        if (item, form) not in self.parts and isinstance(form, Cut):
            self.parts[item, form] = part = item.like(self._tile(item, form))
            make = functools.partial(_take, form, self._extent, self.size)
            self.tasks.append(Task("TileOf", [item, self.start], [part], self._group, make=make))
        return self.parts.get((item, form), item)

    def _first_time(self, item: Item, cut: Cut) -> Item:
        """Returns booleans that broadcast to a tile, and are false where the last one overlaps."""
        last = cut.axis + cut.span - 1
        dims = tuple(n if axis == last else 1 for axis, n in enumerate(self._tile(item, cut)))
        extent, size, count = self._extent, self.size, self.count

        def make(task: Task, inputs: list[tf.Tensor], sizer: Sizer) -> list[tf.Tensor]:
            # The second test is a constant, with which XLA drops the mask.
            is_even = tf.equal(sizer(count * size), sizer(extent))
            is_new = (tf.range(sizer(size)) >= inputs[0]) | is_even
            spread = _vector([cut.outer, size, cut.inner(item.dims, extent) or 1], sizer)
            return [tf.reshape(tf.broadcast_to(is_new[:, None], spread), _vector(dims, sizer))]

        if (cut, dims) not in self._flags:
            self._flags[cut, dims] = flags = Item(dims, tf.bool)
            self.tasks.append(Task("Flags", [self.repeated], [flags], self._group, make=make))
        return self._flags[cut, dims]


def write_loop(task: Task, scope: Scope) -> tuple[list[tf.Tensor], tf.Operation]:
    """Returns the results, and the loop's own operation."""
    loop = task.loop
    assert loop is not None
    plans = list(zip(task.outputs, loop.results, loop.forms, strict=True))

    def step(index: tf.Tensor, so_far: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        totals = dict(zip(loop.results, so_far, strict=True))
        body = scope.inside({item: totals[item] for item in loop.continued})
        due = index * body.sizer(loop.size)
        body.give(loop.start, start := tf.minimum(due, body.sizer(loop.extent - loop.size)))
        body.give(loop.repeated, due - start)
        for inner in loop.body:
            body.run(inner)
        joined = []
        for item, result, form in plans:
            old, new = totals[result], body.tensor(result)
            if isinstance(form, Cut):
                tile = tf.reshape(new, _vector([1, *_folded(item, form, loop)], body.sizer))
                new = tf.tensor_scatter_nd_update(old, [[index]], tile)
            elif result not in loop.continued:
                new = _JOINS[form](old, tf.cast(new, old.dtype))
            new.set_shape(old.shape)
            body.give(_carried(item, form, loop, new), new)
            joined.append(new)
        return index + 1, joined

    # Or XLA would fill the buffers of all loops when the step begins.
    given = [item for item in task.inputs if item.from_batch and item.dtype.is_floating]
    is_due = tasks.true_after(list(map(scope.tensor, given)))
    first = [
        scope.begun[item] if item in scope.begun else _blank(item, form, loop, is_due, scope.sizer)
        for item, _, form in plans
    ]
    count = scope.sizer(loop.count)
    last, totals = tf.while_loop(
        lambda index, _: index < count, step, (0, first), parallel_iterations=1, name="tiles"
    )
    for (item, _, form), *ends in zip(plans, first, totals, strict=True):
        for tensor in ends if item not in scope.begun else ():
            scope.give(_carried(item, form, loop, tensor), tensor)
    return [
        total if item in scope.begun else _finished(total, item, form, loop, scope.sizer)
        for (item, _, form), total in zip(plans, totals, strict=True)
    ], op_facts.behind_identities(last).op


def _carried(item: Item, form: Form, loop: Loop, tensor: tf.Tensor) -> Item:
    """Describes what the loop carries from one trip to the next, on its way to `item`."""
    dims = (loop.count, *_folded(item, form, loop)) if isinstance(form, Cut) else item.dims
    return Item(dims, tensor.dtype)


def _blank(item: Item, form: Any, loop: Loop, is_due: tf.Tensor, sizer: Sizer) -> tf.Tensor:
    if isinstance(form, Cut):
        dims, value = [loop.count, *_folded(item, form, loop)], tf.zeros((), item.dtype)
    else:
        dims, value = list(item.dims), filler.neutral(item, form)
        if item.dtype in (tf.float16, tf.bfloat16) and form in cuts.MASKED:
            value = tf.cast(value, tf.float32)
    never = ~value if value.dtype == tf.bool else tf.ones_like(value)
    return tf.raw_ops.Fill(dims=_vector(dims, sizer), value=tf.where(is_due, value, never))


def _finished(total: tf.Tensor, item: Item, form: Form, loop: Loop, sizer: Sizer) -> tf.Tensor:
    if form == "mean":
        total *= tf.cast(sizer(loop.size), total.dtype) / tf.cast(sizer(loop.extent), total.dtype)
    if not isinstance(form, Cut):
        return tf.cast(total, item.dtype)
    count, size = loop.count, loop.size
    before, _, after = _folded(item, form, loop)
    tiles = tf.transpose(total, [1, 0, 2, 3])
    tiles = tf.reshape(tiles, _vector([before, count * size, after], sizer))
    spans = [0, (count - 1) * size], [2 * count * size - size - loop.extent, -1]
    pieces = [
        tf.slice(tiles, _vector([0, first, 0], sizer), _vector([-1, length, -1], sizer))
        for first, length in spans
    ]
    return tf.reshape(tf.concat(pieces, 1), _vector(item.dims, sizer))


def _take(
    cut: Cut, extent: Size, size: Size, task: Task, inputs: list[tf.Tensor], sizer: Sizer
) -> list[tf.Tensor]:
    (whole, start), dims = inputs, task.inputs[0].dims
    if cut.spread:
        dims = (*dims[: cut.axis], *cut.spread, *dims[cut.axis + cut.span :])
        whole = tf.broadcast_to(whole, _vector(dims, sizer))
    before, after = _around(dims, cut, extent)
    whole = tf.reshape(whole, _vector([before, extent, after], sizer))
    if task.has_any_start:  # XLA would compile a slice for each start that it is handed.
        tile = tf.gather(whole, start + tf.range(sizer(size)), axis=1)
    else:
        tile = tf.slice(whole, tf.stack([0, start, 0]), _vector([before, size, after], sizer))
    return [tf.reshape(tile, _vector(task.outputs[0].dims, sizer))]


def _folded(item: Item, cut: Cut, loop: Loop) -> list[Size]:
    before, after = _around(item.dims, cut, loop.extent)
    return [before, loop.size, after]


def _around(dims: Shape, cut: Cut, extent: Size) -> tuple[Size, Size]:
    """Returns how many elements lie before and after the extent, as factors."""
    inner = cut.inner(dims, extent)
    assert inner is not None
    later = dims[cut.axis + cut.span :]
    return sizes.product(dims[: cut.axis]) * cut.outer, inner * sizes.product(later)


def _vector(dims: Sequence[Size], sizer: Sizer) -> tf.Tensor:
    return folding.tensor_of(folding.as_entries(list(dims)), tf.int32, lambda size, _: sizer(size))
