"""Computes, ahead of a step, those of its tensors that follow from the batch and constants alone.

Masks are such tensors. Each layer of a model builds the same one again, so equal ones are merged.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph import copying
from keras_xla_dist.core.graph.walks import in_order_of_need
from keras_xla_dist.core.memory.tasks import Graph, Item, Task
from keras_xla_dist.core.partition import folding, sizes
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.private.tf_private import tf_private


class Early:
    """Knows which items need no variable, no exchange and no replica's place in the job."""

    def __init__(self, graph: Graph, inputs: Sequence[Item], rows: Size) -> None:
        self._graph, self._rows = graph, rows
        self._twins: dict[Item, Item | None] = {item: item for item in inputs}
        self._first: dict[Hashable, Item] = {}
        self.value: Callable[[Item], np.ndarray | None] = functools.cache(self._value)
        for task in graph.tasks:
            if task.type == "Mask":  # Recomputing's gate, which lets everything through.
                self._twins[task.outputs[0]] = self.twin(task.inputs[1])
            elif task.is_free and task.node and all(twins := tuple(map(self.twin, task.inputs))):
                kind = outline(task)
                for index, item in enumerate(task.outputs):
                    self._twins[item] = self._first.setdefault((kind, twins, index), item)

    def twin(self, item: Item) -> Item | None:
        """Returns the first item that is computed just as `item` is, or None if it is not early."""
        if item not in self._twins:
            key: Hashable = None
            if item.entries is not None:
                used = set().union(*map(sizes.unknowns, item.entries.flat))
                if used <= sizes.unknowns(self._rows):
                    key = item.dtype, item.dims, tuple(item.entries.flat)
            elif item.tensor is not None and item.tensor.op.type == "Const":
                key = item.tensor.op.get_attr("value").SerializeToString()
            self._twins[item] = None if key is None else self._first.setdefault(key, item)
        return self._twins[item]

    def tasks_for(self, items: Sequence[Item]) -> list[Task]:
        def makers(own: Sequence[Item]) -> list[Task]:
            twins = filter(None, map(self.twin, own))
            return list(filter(None, map(self._graph.maker.get, twins)))

        return in_order_of_need(makers(items), lambda task: makers(task.inputs))

    def computed(
        self, items: Sequence[Item], given: Mapping[Item, tf.Tensor], rows: int
    ) -> list[tf.Tensor]:
        """Adds early items to the current graph, for a batch of `rows` with the inputs `given`."""
        values: dict[Item | None, tf.Tensor] = {**given}  # type: ignore[dict-item]

        def tensor(item: Item) -> tf.Tensor:
            if (twin := self.twin(item)) not in values:
                assert twin is not None
                if twin.entries is None:
                    assert twin.tensor is not None
                    values[twin] = copying.copy_op(twin.tensor.op, []).outputs[0]
                else:
                    numbers = [self.number(size, rows) for size in twin.entries.flat]
                    entries = folding.as_entries(numbers).reshape(twin.entries.shape)
                    values[twin] = folding.tensor_of(entries, twin.dtype, sizes.as_tensor)
            return values[twin]

        for task in self.tasks_for(items):
            assert task.node is not None
            results = copying.copy_op(task.node.op, list(map(tensor, task.inputs))).outputs
            values.update(zip(task.outputs, results, strict=True))
        return list(map(tensor, items))

    def number(self, size: Size, rows: int) -> int:
        return sizes.evaluated(size, dict.fromkeys(sizes.unknowns(self._rows), rows))

    def _value(self, item: Item) -> np.ndarray | None:
        """Returns the value of an early item that does not depend on the batch."""
        if item.tensor is not None and item.tensor.op.type == "Const":
            return np.asarray(tf.get_static_value(item.tensor))
        return _evaluated(lambda: self.computed([item], {}, 1)[0])


def outline(task: Task) -> Hashable:
    """Returns what is equal for tasks that compute the same function of their inputs."""
    assert task.node is not None
    attributes = task.node.definition.attr
    own = sorted(name for name in attributes if not name.startswith("_"))
    return task.type, *(attributes[name].SerializeToString() for name in own)


_results: dict[Hashable, Any] = {}


def applied(task: Task, numbers: Sequence[Any]) -> Any:
    """Returns what an elementwise task makes of some scalars, or None if that cannot be told."""

    def make() -> tf.Tensor:
        assert task.node is not None
        pairs = zip(numbers, task.inputs, strict=True)
        return copying.copy_op(task.node.op, [tf.constant(n, i.dtype) for n, i in pairs]).outputs[0]

    if (key := (outline(task), *map(repr, numbers))) not in _results:
        _results[key] = None if (result := _evaluated(make)) is None else result[()]
    return _results[key]


def _evaluated(make: Callable[[], tf.Tensor]) -> np.ndarray | None:
    with tf.Graph().as_default():
        value = tf_private.evaluate_constant(make())
    return None if value is None else np.asarray(value)
