"""Builds the loop that runs a step piece by piece. A piece is some rows of the batch at one length.

It is the loop over micro-batches, with two differences: each trip reads its rows and its lengths
from a table that the host has made for this batch, and XLA compiles the body for each such shape.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_xla_dist.core.memory import cuts, loops, tasks
from keras_xla_dist.core.memory.cuts import Cut, Division, Form
from keras_xla_dist.core.memory.loops import Writer, vector
from keras_xla_dist.core.memory.tasks import Item, Loop, Make, Sizer, Task
from keras_xla_dist.core.padding import spans
from keras_xla_dist.core.padding.proof import Proof
from keras_xla_dist.core.padding.spans import ROWS, Factor, Span
from keras_xla_dist.core.partition import folding, sizes
from keras_xla_dist.core.partition.sizes import Formula, Size
from keras_xla_dist.core.partition.values import Shape


class Tables(NamedTuple):
    """The inputs that the host adds to one replica's step."""

    # For each piece: its rows, its lengths, where it starts in `order`, and its filler rows.
    pieces: tf.Tensor
    order: tf.Tensor  # The replica's rows, the longest first.
    numbers: tf.Tensor  # The place of each of its rows in the batch as the user gave it.


TABLES = len(Tables._fields)


class Piece:
    """The sizes of the piece that a loop is working on, for a loop that takes `most` long rows."""

    is_even = False

    def __init__(self, proof: Proof, tables: Tables, most: int) -> None:
        self.proof, self.tables = proof, tables
        self._shape: Any = None  # In the graph of the body that is being written.
        self.rows = self._measured(0, most)
        self.lengths: list[Size] = [
            self._measured(1 + sequence, length) if sequence in proof.among else length
            for sequence, length in enumerate(proof.step.sequences.lengths)
        ]

    def _measured(self, column: int, typical: int) -> Formula:
        return tasks.measured(lambda sizer: self._shape[column], typical, 1)

    def start(self, loop: Loop, scope: Writer) -> list[tf.Tensor]:
        return self._place(tf.constant(0), scope)

    def _place(self, index: tf.Tensor, scope: Writer) -> list[tf.Tensor]:
        # The shape is carried, since XLA compiles for each value of whatever a size is made from.
        shape = tf.gather(self.tables.pieces, index)[: 1 + len(self.lengths)]
        shape.set_shape([1 + len(self.lengths)])
        self._describe(shape, scope)
        return [index, shape]

    def _describe(self, shape: tf.Tensor, scope: Writer) -> None:
        entries = folding.as_entries([self.rows, *self.lengths])
        scope.give(Item(entries.shape, tf.int32, entries=entries), shape)

    def goes_on(self, loop: Loop, place: list[tf.Tensor]) -> tf.Tensor:
        return place[1][0] > 0

    def enter(self, loop: Loop, place: list[tf.Tensor], body: Writer) -> list[tf.Tensor]:
        index, self._shape = place
        self._describe(self._shape, body)
        start, filler = tf.unstack(tf.gather(self.tables.pieces, index)[-2:], 2)
        # The filler comes first, as copies of the first real row.
        places = start + tf.maximum(tf.range(body.sizer(self.rows)) - filler, 0)
        body.give(loop.start, tf.gather(self.tables.order, places))
        body.give(loop.repeated, filler)
        return self._place(index + 1, body)

    def buffer(self, loop: Loop, item: Item, cut: Cut) -> Shape:
        before, after = loops.around(item.dims, cut, loop.extent)
        return loop.extent, before, after

    def put(
        self, loop: Loop, buffer: tf.Tensor, part: tf.Tensor, shape: Shape, body: Writer
    ) -> tf.Tensor:
        _, before, after = shape
        part = tf.transpose(
            tf.reshape(part, vector([before, self.rows, after], body.sizer)), [1, 0, 2]
        )
        return tf.tensor_scatter_nd_update(buffer, body.tensor(loop.start)[:, None], part)

    def whole(self, loop: Loop, buffer: tf.Tensor, shape: Shape, sizer: Sizer) -> tf.Tensor:
        return tf.transpose(buffer, [1, 0, 2])

    def loop_of(
        self,
        divisions: Mapping[Task, Division],
        outputs: Sequence[Item],
        extent: Size,
        most: int,
        group: int,
    ) -> Task:
        return _Body(self, extent, most, group).loop(divisions, outputs, self)


class _Body(loops.Body):
    def __init__(self, piece: Piece, extent: Size, most: int, group: int) -> None:
        super().__init__(extent, most, group)
        self._proof, self._lengths = piece.proof, piece.lengths
        self.size, self.start = piece.rows, Item((piece.rows,), tf.int32)
        self._taken: dict[tuple[Item, Form, tuple[Span, ...]], Item] = {}

    def add(self, task: Task, division: Division) -> None:
        if task.type == "Mean":  # Its terms are sums, since pieces differ in size.
            forms = ["sum" if form == "mean" else form for form in division.outputs]
            division = division._replace(outputs=forms)
        super().add(task, division)
        if task.type == "Mean":
            copy = self.tasks[-1]
            short, full = (_entries_of_a_mean(one) for one in (copy, task))
            if short != full:
                copy.make = functools.partial(_rescaled, copy.make, short, full)

    def _own_spans(self, task: Task, slot: int) -> tuple[Span, ...]:
        slots = (link.slots[slot] for link in self._proof.links.get(task, ()))
        return spans.in_order(filter(None, slots))

    def entries(self, task: Task, division: Division, index: int) -> list[Size] | None:
        found = cuts.tile_entries(task, division, index, self.extent, self.size)
        if task.type == "Reshape" and index == 1 and self._own_spans(task, 2):
            return list(self.dims(task.outputs[0], division.outputs[0]))
        for link in self._proof.links.get(task, ()):
            for entry in (entry for own, entry in link.sized if own == index):
                given = task.inputs[index].entries
                assert given is not None
                found = found or list(given.flat)
                span = link.span._replace(axis=entry)
                found = list(spans.resized(tuple(found), [span], self._lengths))
        return found

    def dims(self, item: Item, form: Form) -> Shape:
        return spans.resized(super().dims(item, form), self._proof.spans(item), self._lengths)

    def operand(self, task: Task, index: int, form: Form) -> Item:
        item, own = task.inputs[index], self._own_spans(task, index)
        made = self.parts.get((item, form))
        if made and (isinstance(form, Cut) or own == self._proof.spans(item)):
            return made
        source = made or item
        if not (own or isinstance(form, Cut)):
            return source
        if (key := (item, form, own)) not in self._taken:
            dims = spans.resized(super().dims(item, form), own, self._lengths)
            self._taken[key] = part = item.like(dims)
            make = functools.partial(self._take, self._factors(item, form, own))
            self.tasks.append(Task("TileOf", [source, self.start], [part], self.group, make=make))
        return self._taken[key]

    def result(self, item: Item, form: Form) -> Item:
        part, own = super().result(item, form), self._proof.spans(item)
        if not own:
            return part
        padded = item.like(super().dims(item, form))
        make = functools.partial(self._pad, self._factors(item, form, own))
        is_backward = any(task.is_backward for task in self.tasks)
        self.tasks.append(Task("Pad", [part], [padded], self.group, None, make, True, is_backward))
        return padded

    def first_time(self, item: Item, cut: Cut) -> Item:
        factors = self._factors(item, cut, self._proof.spans(item))
        factors = [factor for factor in factors if factor.axis == cut.axis]
        dims = tuple(n if axis == cut.axis else 1 for axis, n in enumerate(self.dims(item, cut)))

        def make(task: Task, inputs: list[tf.Tensor], sizer: Sizer) -> list[tf.Tensor]:
            is_real = tf.range(sizer(self.size)) >= inputs[0]
            is_real = tf.reshape(is_real, [-1 if _counts_rows(factor) else 1 for factor in factors])
            is_real = tf.broadcast_to(is_real, vector(list(map(self._size, factors)), sizer))
            return [tf.reshape(is_real, vector(dims, sizer))]

        return self.flags((tuple(factors), dims), dims, make)

    def _factors(self, item: Item, form: Form, own: Sequence[Span]) -> list[Factor]:
        rows = [spans.rows_of(item.dims, form, self.extent)] if isinstance(form, Cut) else []
        return spans.unfolded(item.dims, [*own, *rows])

    def _size(self, factor: Factor) -> Size:
        """Returns the size of an unfolded axis within a piece."""
        if factor.span is None:
            return factor.size
        return self.size if _counts_rows(factor) else self._lengths[factor.span.sequence]

    def _take(
        self, factors: list[Factor], task: Task, inputs: list[tf.Tensor], sizer: Sizer
    ) -> list[tf.Tensor]:
        whole, rows = inputs
        head = [factor.size if _counts_rows(factor) else self._size(factor) for factor in factors]
        part = tf.reshape(whole, vector([factor.size for factor in factors], sizer))
        part = tf.slice(part, [0] * len(factors), vector(head, sizer))
        for axis in (axis for axis, factor in enumerate(factors) if _counts_rows(factor)):
            part = tf.gather(part, rows, axis=axis)
        return [tf.reshape(part, vector(task.outputs[0].dims, sizer))]

    def _pad(
        self, factors: list[Factor], task: Task, inputs: list[tf.Tensor], sizer: Sizer
    ) -> list[tf.Tensor]:
        own = list(map(self._size, factors))
        pairs = zip(factors, own, strict=True)
        margins = [[0, 0 if _counts_rows(factor) else factor.size - size] for factor, size in pairs]
        padded = tf.pad(tf.reshape(inputs[0], vector(own, sizer)), vector(margins, sizer))
        return [tf.reshape(padded, vector(task.outputs[0].dims, sizer))]


def _counts_rows(factor: Factor) -> bool:
    return factor.span is not None and factor.span.sequence == ROWS


def _entries_of_a_mean(task: Task) -> Size:
    count = sizes.quotient(
        *(sizes.product(item.dims) for item in (task.inputs[0], task.outputs[0]))
    )
    assert count is not None
    return count


def _rescaled(
    make: Make | None, short: Size, full: Size, task: Task, inputs: list[tf.Tensor], sizer: Sizer
) -> list[tf.Tensor]:
    """Turns a mean over a piece into that piece's share of the mean over all rows and positions."""
    assert make is not None
    (mean,) = make(task, inputs, sizer)
    dtype = tf.float64 if mean.dtype == tf.float64 else tf.float32
    share = tf.cast(sizer(short), dtype) / tf.cast(sizer(full), dtype)
    return [tf.cast(tf.cast(mean, dtype) * share, mean.dtype)]
