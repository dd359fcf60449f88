"""Turns a list of tasks back into a scheduled flow.

New tasks, such as loops and recomputed copies, get new operations in the step's graph. The
operations that were there already are rewired to read their results.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_xla_dist.core.graph import bodies, copying
from keras_xla_dist.core.graph.flow import Edit, Flow, Node
from keras_xla_dist.core.memory import loops, tasks
from keras_xla_dist.core.memory.reading import Draft
from keras_xla_dist.core.memory.tasks import Item, Measured, Sizer, Task
from keras_xla_dist.core.partition import folding, sizes
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.plan.placement import Place
from keras_xla_dist.core.plan.plan import Schedule


class Written(NamedTuple):
    """Holds the rewritten schedule, and says how its tensors and operations match the tasks."""

    schedule: Schedule  # Its groups keep their numbers.
    items: Mapping[int, Item]  # By the id of a tensor, in the bodies of new loops too.
    # The operations that give each new task its results.
    operations: Mapping[Task, Sequence[tf.Operation]]


def write(draft: Draft, listed: Sequence[Task]) -> Written:
    """Adds the new tasks in `listed` to the draft's graph, and returns the new schedule."""
    old, items = draft.schedule, dict(draft.items)
    graph, edit = old.flow.graph, Edit(old.flow)
    results: dict[Task, Sequence[tf.Operation]] = {}
    groups = {node.op: index for index, group in enumerate(old.groups) for node in group}
    values: dict[Item, tf.Tensor] = {}
    constants = _computed_constants(listed)
    marks = [graph.num_operations()]  # After each task, and then after each measurement.
    with tf.init_scope(), graph.as_default(), bodies.xla_context():
        for task in listed:
            if task.make or task.loop:
                outputs = _Writer(values, items, results, constants).run(task)
                for item, tensor in zip(task.outputs, outputs, strict=True):
                    if item.tensor is not None:
                        edit.replace(item.tensor, tensor)
            elif node := task.node:
                pairs = zip(node.inputs, task.inputs, strict=False)
                new = [t if draft.items[id(t)] is item else values[item] for t, item in pairs]
                if list(map(id, new)) != list(map(id, node.inputs)):
                    edit.change(node, inputs=new)
            marks.append(graph.num_operations())
        # Shapes are computed from known sizes, since reading one would keep the whole tensor alive.
        for node in draft.measurements:
            for tensor in node.op.outputs:
                edit.replace(tensor, size := _Writer({}, {}, {}, {}).listed(items[id(tensor)]))
                items[id(size)] = items[id(tensor)]
            marks.append(graph.num_operations())
    operations = graph.get_operations()
    made: Iterator[list[tf.Operation]] = (operations[a:b] for a, b in itertools.pairwise(marks))
    of_tasks = {task.node.op: task.group for task in listed if task.node and not task.make}
    of_tasks |= {op: task.group for task in listed for op in next(made)}
    groups |= {op: groups[node.op] for node in draft.measurements for op in next(made)} | of_tasks
    flow, known = edit.linked(), {node.op for node in old.flow.all_nodes()}
    for node in reversed(flow.nodes):  # What has no task follows its readers, if they have moved.
        for source in (source for source in node.sources if source.op not in of_tasks):
            groups[source.op] = min(groups[source.op], groups[node.op])
    for node in flow.all_nodes():  # A new loop's body knows what it is given by the same items.
        for body in node.bodies if node.op not in known else ():
            pairs = zip(body.inputs, node.arguments, strict=True)
            items |= {
                id(a): items[id(b)] for a, b in pairs if id(b) in items and id(a) not in items
            }
    return Written(_scheduled(old, flow, groups), items, results)


def _is_literal(item: Item) -> bool:
    return item.tensor is not None and item.tensor.op.type == "Const"


def _computed_constants(listed: Sequence[Task]) -> dict[Item, Task]:
    """Returns the scalars that follow from constants alone, each with the task that computes it.

    A loop's body computes these for itself. If it were given them, XLA would not know their values,
    and would compile the `x ** (3 - 1)` in GELU's gradient as a general power.
    """
    found: dict[Item, Task] = {}
    for task in listed:
        is_constant = all(item in found or _is_literal(item) for item in task.inputs)
        if is_constant and task.node and task.is_free and not task.make:
            found |= {item: task for item in task.outputs[:1] if not item.dims}
    return found


def _scheduled(old: Schedule, flow: Flow, groups: Mapping[tf.Operation, int]) -> Schedule:
    known = {node.op: place for node, place in old.places.items()}
    members: list[list[Node]] = [[] for _ in old.groups]
    places = {}
    for node in flow.nodes:
        members[group := groups[node.op]].append(node)
        usual = Place(old.places[old.groups[group][0]].lane, is_cause=False)
        own = known.get(node.op, usual)
        places[node] = own if own.lane is usual.lane else usual
    return Schedule(flow, members, places)


class _Writer:
    """Writes tasks, and holds their tensors, in the step's graph or, given `begun`, a loop body."""

    def __init__(
        self,
        values: MutableMapping[Item, tf.Tensor],
        items: dict[int, Item],
        results: dict[Task, Sequence[tf.Operation]],
        constants: Mapping[Item, Task],
        begun: Mapping[Item, tf.Tensor] | None = None,
    ) -> None:
        self._items, self._results, self._constants = items, results, constants
        self._values, self._is_body = values, begun is not None
        self.begun: Mapping[Item, tf.Tensor] = begun or {}
        self.sizer: Sizer = functools.cache(self._size)

    def inside(self, begun: Mapping[Item, tf.Tensor]) -> "_Writer":
        values = collections.ChainMap({}, self._values)
        return _Writer(values, self._items, self._results, self._constants, begun)

    def give(self, item: Item, tensor: tf.Tensor) -> None:
        self._values[item], self._items[id(tensor)] = tensor, item

    def run(self, task: Task) -> Sequence[tf.Tensor]:
        if task.make:
            outputs = task.make(task, list(map(self.tensor, task.inputs)), self.sizer)
            self._results[task] = [tensor.op for tensor in outputs]
        else:
            outputs, loop = loops.write_loop(task, self)
            self._results[task] = [loop, *(t.op for t in outputs if t.op.type != "Identity")]
        for item, tensor in zip(task.outputs, outputs, strict=True):
            if tensor.shape.rank in (None, len(item.dims)) and tasks.are_exact(item.dims):
                tensor.set_shape([size if isinstance(size, int) else None for size in item.dims])
            self.give(item, tensor)
        return outputs

    def tensor(self, item: Item) -> tf.Tensor:
        if item in self._values:
            return self._values[item]
        if item.tensor is None:
            return self.listed(item)
        if self._is_body and (_is_literal(item) or item in self._constants):
            inputs = self._constants[item].inputs if item in self._constants else ()
            return copying.copy_op(item.tensor.op, list(map(self.tensor, inputs))).outputs[0]
        return item.tensor

    def listed(self, item: Item) -> tf.Tensor:
        assert item.entries is not None
        return folding.tensor_of(item.entries, item.dtype, lambda n, to: tf.cast(self.sizer(n), to))

    def _size(self, size: Size) -> tf.Tensor:
        def value_of(unknown: sizes.Unknown) -> tf.Tensor:
            assert isinstance(unknown, Measured)
            alone = sizes.Formula({(unknown,): 1})
            return unknown.make(self.sizer) if size == alone else self.sizer(alone)

        return sizes.as_tensor(size, tf.int32, value_of)
