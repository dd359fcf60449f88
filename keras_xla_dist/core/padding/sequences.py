"""Finds the axes of a step that count the positions of its input sequences.

The second axis of each input is followed through the step, forwards and backwards, by the same
rules that divide the rows among the replicas. All axes that can be reached from each other make up
one sequence. Self-attention has its sequence twice, and an encoder and a decoder have one each.
"""

import collections
import contextlib
import enum
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from keras_xla_dist.core.memory import tasks
from keras_xla_dist.core.memory.tasks import Graph, Item, Task
from keras_xla_dist.core.padding import spans
from keras_xla_dist.core.padding.spans import Span
from keras_xla_dist.core.partition import folding, sizes
from keras_xla_dist.core.partition.signatures import Labels
from keras_xla_dist.core.partition.values import NoRule

# For operations that read or write positions by index: the slot that has the positions, the slot
# that has the indices, and the input that says how many positions there are.
INDEXED = {"GatherV2": (0, 1, None), "DenseBincount": (3, 0, 1)}
_SLICES = {"StridedSlice": 0, "StridedSliceGrad": 5}  # The slot of the whole tensor.


class Use(enum.Enum):
    """What an operation does with the positions of a span."""

    KEEPS = enum.auto()  # Each position of the result depends only on that position of the inputs.
    REDUCES = enum.auto()
    NORMALISES = enum.auto()  # It is a softmax over them.
    PICKS = enum.auto()  # It reads or writes only some, which are known before the step runs.


class Link(NamedTuple):
    """How one span goes through a task. A slot is an input's number, or an output's after those."""

    use: Use
    slots: tuple[Span | None, ...]
    sized: tuple[tuple[int, int], ...] = ()  # The integers that measure it, as (input, entry).
    reach: int = 0  # How many leading positions a slice needs.

    @property
    def span(self) -> Span:
        return next(span for span in self.slots if span)


class Sequences:
    """The sequences of one step, and the spans of each tensor that has rows."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Item], on_rows: Container[Task], with_rows: set[Item]
    ) -> None:
        self._graph, self._on_rows, self._with_rows = graph, on_rows, with_rows
        self.lengths: list[int] = []
        self.sizes: list[int] = []  # For each sequence, the elements of all tensors that have it.
        self._spans: dict[Item, dict[Hashable, Span]] = collections.defaultdict(dict)
        self._links: dict[tuple[Task, int, Span], Link | None] = {}
        for item in inputs:
            length = item.dims[1] if item in with_rows and len(item.dims) > 1 else None
            if isinstance(length, int) and length > 1 and (1, length, 1) not in self._spans[item]:
                self.lengths.append(length)
                self.sizes.append(self._follow(item, Span(len(self.sizes), 1, length)))

    def spans(self, item: Item, among: Container[int]) -> tuple[Span, ...]:
        own = self._spans.get(item)
        return spans.in_order(s for s in own.values() if s.sequence in among) if own else ()

    def links(self, task: Task, among: Container[int]) -> dict[tuple[int, Span], Link | None]:
        """Returns the link for each slot and span of a task, or None where it has no rule."""
        return {
            (slot, span): self._links.get((task, slot, span))
            for slot, item in enumerate((*task.inputs, *task.outputs))
            for span in self.spans(item, among)
        }

    def _follow(self, start: Item, span: Span) -> int:
        pending, total = [(start, span)], 0
        while pending:
            item, span = pending.pop()
            if item not in self._with_rows or span[1:] in self._spans[item]:
                continue
            self._spans[item][span[1:]], total = span, total + item.count
            near = self._graph.maker.get(item), *self._graph.users.get(item, ())
            for task in (task for task in near if task and task in self._on_rows):
                items = *task.inputs, *task.outputs
                for slot in (slot for slot, one in enumerate(items) if one is item):
                    if (task, slot, span) not in self._links and (link := _link(task, slot, span)):
                        self._links |= {(task, i, s): link for i, s in enumerate(link.slots) if s}
                        pending += [(one, s) for one, s in zip(items, link.slots, strict=True) if s]
        return total


def _link(task: Task, slot: int, span: Span) -> Link | None:
    items = *task.inputs, *task.outputs
    with contextlib.suppress(NoRule):
        if task.type == "Reshape":
            data, result = task.inputs[0].dims, task.outputs[0].dims
            old = span if slot == 0 else spans.reshaped(span, result, data)
            new = spans.reshaped(old, data, result)
            return Link(Use.KEEPS, (old, None, new))
        is_whole_axis = items[slot].dims[span.axis] == span.length
        if task.type == "Softmax" and span.axis == len(items[slot].dims) - 1 and is_whole_axis:
            return Link(Use.NORMALISES, (span, span))
        if signature := task.signature:
            rest = [()] * (len(task.inputs) - len(signature.inputs))
            labelled = [*signature.inputs, *rest, *signature.outputs]
            label = labelled[slot][span.axis] if labelled[slot] else None
            if label is not None and label not in signature.resized:
                return _by_label(task, labelled, label, slot, span)
            if is_whole_axis:
                return _by_position(task, slot, span)
    return None


def _by_label(
    task: Task, labelled: Sequence[Labels], label: Hashable, slot: int, span: Span
) -> Link:
    signature, items = task.signature, (*task.inputs, *task.outputs)
    assert signature is not None
    size, slots = items[slot].dims[span.axis], []
    for item, labels in zip(items, labelled, strict=True):
        axes = [axis for axis, own in enumerate(labels) if own == label]
        if axes and (len(axes) > 1 or len(labels) != len(item.dims) or item.dims[axes[0]] != size):
            raise NoRule
        slots.append(span._replace(axis=axes[0]) if axes else None)
    sized = []
    for index, labels in signature.size_inputs.items():
        for entry in (entry for entry, own in enumerate(labels) if own == label):
            entries = task.inputs[index].entries
            if entries is None or entries.flat[entry] not in (0, size):
                raise NoRule
            sized += [(index, entry)] if entries.flat[entry] == size else []
    if all(slots[len(task.inputs) :]):
        return Link(Use.KEEPS, tuple(slots), tuple(sized))
    is_mean = task.type == "Mean" and task.outputs[0].dtype.is_floating
    if len(task.outputs) > 1 or not (is_mean or signature.reduction in ("sum", "any", "all")):
        raise NoRule
    return Link(Use.REDUCES, tuple(slots), tuple(sized))


def _by_position(task: Task, slot: int, span: Span) -> Link:
    """Links a span that an operation takes apart, as `x[:, 0]` and its gradient do."""
    slots = tuple(span if own == slot else None for own in range(len(task.inputs) + 1))
    if task.type in INDEXED and slot == INDEXED[task.type][0]:
        count = INDEXED[task.type][2]
        return Link(Use.PICKS, slots, () if count is None else ((count, 0),))
    if _SLICES.get(task.type) != slot or task.node is None:
        raise NoRule
    bounds = [item.entries for item in task.inputs[1:4]]
    if any(entries is None for entries in bounds):
        raise NoRule
    spec = folding.slice_spec(task.node.op, *bounds)
    indices = [index for index in spec if index is not None]
    if any(index is ... for index in indices):
        dots = next(place for place, index in enumerate(indices) if index is ...)
        rank = len((*task.inputs, *task.outputs)[slot].dims)
        indices[dots : dots + 1] = [slice(None)] * (rank - len(indices) + 1)
    index = indices[span.axis]
    first, end = (index.start or 0, index.stop) if isinstance(index, slice) else (index, index + 1)
    is_forwards = not isinstance(index, slice) or index.step == 1
    is_early = isinstance(first, int) and isinstance(end, int) and 0 <= first < end
    if not (is_forwards and is_early and 2 * end <= sizes.estimate(span.length)):
        raise NoRule
    return Link(Use.PICKS, slots, ((0, span.axis),) if slot else (), end)


def has_exact_sizes(task: Task) -> bool:
    return all(tasks.are_exact(item.dims) for item in (*task.inputs, *task.outputs))
