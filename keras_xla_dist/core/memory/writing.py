"""Turns tasks back into a scheduled flow."""

import collections
import functools
from collections.abc import Callable, MutableMapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import bodies, copying
from keras_xla_dist.core.graph.flow import Edit, Node
from keras_xla_dist.core.memory import loops
from keras_xla_dist.core.memory.reading import Draft
from keras_xla_dist.core.memory.tasks import Item, Loop, Measured, Sizer, Task
from keras_xla_dist.core.partition import folding, sizes
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.plan.placement import Lane, Place
from keras_xla_dist.core.plan.plan import Schedule


def write(draft: Draft, listed: Sequence[Task]) -> tuple[Schedule, dict[int, Item]]:
    """Also returns the item of each tensor, by its id. The groups keep their numbers."""
    old, items = draft.schedule, dict(draft.items)
    graph, edit = old.flow.graph, Edit(old.flow)
    groups = {node.op: index for index, group in enumerate(old.groups) for node in group}
    fixed: dict[tf.Operation, int] = {}
    spans: list[tuple[int, int, int]] = []
    values: dict[Item, tf.Tensor] = {}
    with tf.init_scope(), graph.as_default(), bodies.xla_context():
        for task in listed:
            first, scope = graph.num_operations(), _Scope(values, is_body=False)
            if task.make or task.loop:
                for item, tensor in zip(task.outputs, scope.run(task), strict=True):
                    items[id(tensor)] = item
                    if item.tensor is not None:
                        edit.replace(item.tensor, tensor)
            elif node := task.node:
                fixed[node.op] = task.group
                pairs = list(zip(node.inputs, task.inputs, strict=False))
                if any(draft.items[id(tensor)] is not item for tensor, item in pairs):
                    new = [t if draft.items[id(t)] is item else values[item] for t, item in pairs]
                    edit.change(node, inputs=new)
            spans.append((first, graph.num_operations(), task.group))
        # Or a shape would keep the whole tensor alive.
        sizes_from = graph.num_operations()
        for node in draft.measurements:
            first, scope = graph.num_operations(), _Scope({}, is_body=False)
            for tensor in node.op.outputs:
                edit.replace(tensor, new := scope.listed(draft.items[id(tensor)]))
                items[id(new)] = draft.items[id(tensor)]
            spans.append((first, graph.num_operations(), groups[node.op]))
    flow, operations = edit.linked(), graph.get_operations()
    for first, last, group in spans:
        (groups if first >= sizes_from else fixed).update(
            dict.fromkeys(operations[first:last], group)
        )
    groups |= fixed
    for node in reversed(flow.nodes):  # What has no task follows its readers, if they have moved.
        for source in (source for source in node.sources if source.op not in fixed):
            groups[source.op] = min(groups[source.op], groups[node.op])

    own_places = {node.op: place for node, place in old.places.items()}
    is_open = draft.lanes.is_open
    added = Place(Lane.XLA) if draft.target.config.for_xla else Place(Lane.PLAIN, is_cause=False)
    members: list[list[Node]] = [[] for _ in old.groups]
    places = {}
    for node in flow.nodes:
        members[group := groups[node.op]].append(node)
        first = old.groups[group][0]
        place = added if is_open(group) else Place(old.places[first].lane, is_cause=False)
        own = own_places.get(node.op, place)
        places[node] = own if own.lane is place.lane or node.exchange else place
    return Schedule(flow, members, places), items


class _Scope:
    """The tensors of the step's graph, or of a loop's body."""

    def __init__(self, values: MutableMapping[Item, tf.Tensor], is_body: bool) -> None:
        self._values, self._is_body = values, is_body
        self.sizer: Sizer = functools.cache(self._size)

    def run(self, task: Task) -> Sequence[tf.Tensor]:
        if task.loop:
            outputs: Sequence[tf.Tensor] = loops.write_loop(task, self.sizer, self._write_body)
        else:
            assert task.make is not None
            outputs = task.make(task, list(map(self._tensor, task.inputs)), self.sizer)
        for item, tensor in zip(task.outputs, outputs, strict=True):
            if tensor.shape.rank in (None, len(item.dims)) and item.dims:
                tensor.set_shape([size if isinstance(size, int) else None for size in item.dims])
            self._values[item] = tensor
        return outputs

    def listed(self, item: Item) -> tf.Tensor:
        assert item.entries is not None
        return folding.tensor_of(item.entries, item.dtype, lambda n, to: tf.cast(self.sizer(n), to))

    def _tensor(self, item: Item) -> tf.Tensor:
        if item not in self._values and item.tensor is None:
            self._values[item] = self.listed(item)
        elif item not in self._values and self._is_body and item.tensor.op.type == "Const":  # type: ignore[union-attr]
            return copying.copy_op(item.tensor.op, []).outputs[0]  # type: ignore[union-attr]
        return self._values.get(item, item.tensor)

    def _size(self, size: Size) -> tf.Tensor:
        def value_of(unknown: sizes.Unknown) -> tf.Tensor:
            assert isinstance(unknown, Measured)
            alone = sizes.Formula({(unknown,): 1})
            return unknown.make(self.sizer) if size == alone else self.sizer(alone)

        return sizes.as_tensor(size, tf.int32, value_of)

    def _write_body(
        self, loop: Loop, places: Callable[[Sizer], dict[Item, tf.Tensor]]
    ) -> tuple[list[tf.Tensor], Sizer]:
        values = collections.ChainMap({}, self._values)  # type: ignore[arg-type]
        body = _Scope(values, is_body=True)
        values.update(places(body.sizer))
        for task in loop.body:
            body.run(task)
        return [values[item] for item in loop.results], body.sizer
