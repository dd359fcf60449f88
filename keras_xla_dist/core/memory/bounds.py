"""Bounds the sizes that depend on a batch's values, such as how many positions a mask picks.

A plan must hold for every batch of a shape, so such a size counts as the most that it can be.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph import marks, op_facts
from keras_xla_dist.core.memory import tasks
from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.partition import folding, sizes
from keras_xla_dist.core.partition.sizes import Size

# No output of these is longer than their first input.
_THINNING = (
    *("DynamicPartition", "ListDiff", "NonMaxSuppression", "Unique"),
    *("SegmentMax", "SegmentMean", "SegmentMin", "SegmentProd", "SegmentSum"),
)
_SHAPED_BY = {"ScatterNd": 2, "StridedSliceGrad": 0}  # The input that is their result's shape.
# No entry of their result is larger than the largest of their first input.
_NO_LARGER = frozenset(
    "Cast ExpandDims GatherV2 Max Min Reshape SelectV2 Slice Squeeze StridedSlice".split()
)
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Cast": np.asarray,
    "Equal": np.equal,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Greater": np.greater,
    "Less": np.less,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "SelectV2": np.where,
}


class Bounds:
    """Tracks upper bounds for a step's integers that depend on values, and not only on shapes."""

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        # The entries of small tensors, in terms of bounded sizes.
        self._entries: dict[Item, np.ndarray] = {}
        # The largest that any entry of a tensor of counts can be.
        self._largest: dict[Item, int] = {}

    def informed(self, task: Task) -> Task:
        """Returns `task` with the bounded entries of its inputs filled in, to work out shapes."""
        if not any(item in self._entries for item in task.inputs):
            return task
        inputs = [
            dataclasses.replace(item, entries=self._entries[item])
            if item in self._entries
            else item
            for item in task.inputs
        ]
        return dataclasses.replace(task, inputs=inputs)

    def note(self, task: Task) -> None:
        """Follows sizes and counts through a task whose outputs have been described."""
        assert task.node is not None
        if not task.inputs or not task.outputs:
            return
        op, (first, *_), result = task.node.op, task.inputs, task.outputs[0]
        if folding.may_fold(op) and (
            found := tasks.described(folding.evaluated, op, self.informed(task).inputs)
        ):
            self._entries.update(zip(task.outputs, found, strict=True))
            return
        if self._at_the_bounds(task):
            return
        first = task.inputs[1] if task.type == "SelectV2" and _is_zero(task.inputs[2]) else first
        largest = 1 if first.dtype.is_bool and task.type == "Cast" else self._largest.get(first)
        if task.type in ("ArgMax", "ArgMin"):
            largest = first.count // max(result.count, 1)
        elif largest is not None and task.type == "Sum":
            largest *= first.count // max(result.count, 1)
        elif largest is not None and task.node.exchange and len(task.outputs) == 1:
            largest *= self._replicas
        elif largest is None or task.type not in _NO_LARGER:
            return
        self._largest[result] = largest
        is_small = folding.is_small_integer(result.dtype, result.dims)
        if is_small and op_facts.is_static(op.outputs[0]):
            size = tasks.bounded(largest, task.node)
            self._entries[result] = np.full(op.outputs[0].shape, size, object)

    def _at_the_bounds(self, task: Task) -> bool:
        """Does arithmetic that no formula expresses as if each size were at its bound."""
        assert task.node is not None
        node, mark, informed = task.node, task.node.exchange, self.informed(task)
        if mark and mark.kind in ("sum", "blocks"):
            factor = self._replicas if mark.kind == "sum" else 1
            pairs = zip(task.inputs, task.outputs, strict=False)
            known = {new: self._entries[old] for old, new in pairs if old in self._entries}
            self._entries |= {item: np.asarray(factor * one) for item, one in known.items()}
            return bool(known)
        operands = [item.entries for item in informed.inputs if item.entries is not None]
        if informed is task or task.type not in _ARITHMETIC or len(operands) < len(task.inputs):
            return False
        with np.errstate(divide="ignore"):
            found = _ARITHMETIC[task.type](*map(np.vectorize(sizes.estimate, [int]), operands))
        as_size = np.vectorize(lambda number: tasks.bounded(int(number), node), [object])
        self._entries[task.outputs[0]] = as_size(found)
        return True

    @staticmethod
    def shapes(task: Task) -> Sequence[Sequence[Size]] | None:
        """Returns the largest shapes of an operation that selects from its first input."""
        assert task.node is not None
        if not task.inputs:
            return None
        first, outputs = task.inputs[0], task.node.op.outputs
        if task.type == "Where":
            return [[tasks.bounded(first.count, task.node), len(first.dims)]]
        if task.type in _SHAPED_BY:
            entries = task.inputs[_SHAPED_BY[task.type]].entries
            return None if entries is None else [list(entries.flat)]
        if task.type.endswith("DynamicStitch"):  # Gradients put each index in once.
            count = sum(item.count for item in task.inputs[: len(task.inputs) // 2])
            return [[tasks.bounded(count, task.node), *task.inputs[-1].dims[1:]]]
        users = outputs[0].consumers() if task.type == "Pad" else ()
        is_bucket = any(isinstance(marks.mark_of(user), marks.Bucketed) for user in users)
        is_slice = task.type.endswith("Slice") and outputs[0].shape.rank == len(first.dims)
        if not (is_bucket or is_slice or task.type.startswith(_THINNING)):
            return None
        shapes = []
        for rank in (tensor.shape.rank or 0 for tensor in outputs):
            most = [sizes.estimate(size) for size in first.dims]
            joined = max(len(most) - rank + 1, 0)  # The result has one axis for these.
            # A bucket is padded to a power of two.
            most = [math.prod(most[:joined]) * (1 + is_bucket), *most[joined:]]
            shapes.append([tasks.bounded(size, task.node) for size in most[:rank]])
        return shapes


def at_most(size: Size) -> Size:
    """Drops what `size` subtracts of bounded sizes, since those may turn out to be zero."""
    if isinstance(size, int) or min(size.terms.values()) > 0:
        return size
    terms = (sizes.Formula({term: n}) * 1 for term, n in size.terms.items())
    return sum(one for one in terms if sizes.estimate(one) > 0 or tasks.are_exact([one]))


def _is_zero(item: Item) -> bool:
    return item.tensor is not None and not item.dims and tf.get_static_value(item.tensor) == 0
