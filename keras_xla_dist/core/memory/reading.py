"""Turns a scheduled flow into tasks, and works out the size of each tensor.

Sizes are formulas in the batch's rows and lengths where possible. A size that depends on the
batch's values gets an upper bound, and any other a guess.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.config import Layout, Target
from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.flow import Flow, Node
from keras_xla_dist.core.memory import tasks
from keras_xla_dist.core.memory.bounds import Bounds, at_most
from keras_xla_dist.core.memory.footprint import Lanes, footprint
from keras_xla_dist.core.memory.fusion import is_view
from keras_xla_dist.core.memory.samples import Sample
from keras_xla_dist.core.memory.tasks import Item, Sizer, Task
from keras_xla_dist.core.partition import folding, sizes
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.trace import Trace
from keras_xla_dist.core.plan.placement import OF_THE_DATA, Lane, Place
from keras_xla_dist.core.plan.plan import Schedule
from keras_xla_dist.core.replicas import distributed_variable
from keras_xla_dist.core.variables.sharded import ShardedVariable

_COMPARISONS = "Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"
_Known = Sequence[Size | None] | None


@dataclasses.dataclass(frozen=True)
class Draft:
    """A draft is a step's list of tasks before any memory is saved."""

    schedule: Schedule
    target: Target
    tasks: Sequence[Task]
    items: Mapping[int, Item]  # By the id of a tensor.
    inputs: Sequence[Item]  # The batch.
    results: Sequence[Item]
    lanes: Lanes
    measurements: Sequence[Node]  # The nodes that read a shape which is known without the tensor.
    groups_on_rows: frozenset[int]  # The groups that work on the batch. Others exchange and update.

    @functools.cached_property
    def is_staged(self) -> bool:
        """Returns whether the step gathers sharded weights, in one stage after another."""
        return any(node.stage for node in self.schedule.flow.nodes)

    def on_rows(self, scale: float) -> dict[int, float]:
        """Returns scales for `Footprint.peak` that leave out what no plan can change."""
        return {g: scale * (g in self.groups_on_rows) for g in range(len(self.lanes.lanes))}


def read(
    schedule: Schedule, target: Target, sample: Sample, trace: Trace, fixes_lengths: bool = False
) -> Draft:
    """Returns a step's draft, for batches no larger than `sample`.

    With `fixes_lengths`, the draft holds only for the sample's own lengths.
    """
    flow, reader, fields = schedule.flow, _Reader(target, schedule.places), len(Layout._fields)
    # A single replica's step then has the number of rows written into its shapes.
    has_fixed_rows = trace.fixed_rows is not None and target.replicas.count == 1
    layout, own = flow.inputs[:fields], flow.inputs[fields:]
    inputs = reader.start(layout, own, sample, has_fixed_rows, fixes_lengths)
    found = reader.run(flow, schedule.groups)
    blocks = _block_numbers(trace.recording.recomputed_blocks)
    for task in found:
        op = task.node and trace.recorded_at(task.node.position)
        task.is_backward = op in trace.recording.backward_ops
        task.block = blocks.get(op)
    _note_comparisons(found)
    lanes = Lanes(
        [None if first.exchange else schedule.places[first].lane for first, *_ in schedule.groups],
        Lane.XLA if target.config.for_xla else Lane.PLAIN,
        target.replicas.have_own_memory,
    )
    on_rows = {op for _, _, op in trace.arithmetic}
    groups = {t.group for t in found if not on_rows or (t.node and t.node.op in on_rows)}
    # An update works on rows too, if they are a sparse gradient's.
    last = max((t.group for t in found if t.is_backward and t.operations), default=math.inf)
    return Draft(
        schedule,
        target,
        found,
        reader.items,
        inputs,
        list(map(reader.item, flow.outputs)),
        lanes,
        reader.measurements,
        frozenset(group for group in groups if group <= last),
    )


def _block_numbers(blocks: Sequence[set[tf.Operation]]) -> dict[tf.Operation, int]:
    """Numbers the operations by their `recompute_grad` block.

    Of nested blocks the outer one counts, unless it is most of the model and so saves nothing.
    """
    numbers: dict[tf.Operation, int] = {}
    total = len(set().union(*blocks))
    for number, block in enumerate(blocks):
        if numbers.keys().isdisjoint(block) or 2 * len(block) <= total:
            numbers |= dict.fromkeys(block, number)
    return numbers


def _note_comparisons(listed: Sequence[Task]) -> None:
    for task in reversed(listed):
        if task.type in _COMPARISONS:
            are_activations = all(
                item.dtype.is_floating and item.from_variables and item.from_batch
                for item in task.inputs
            )
            for item in task.inputs if are_activations else ():
                item.is_compared = True
        elif is_view(task) and task.outputs[0].is_compared:
            task.inputs[0].is_compared = True


class _Reader:
    def __init__(self, target: Target, places: Mapping[Node, Place]) -> None:
        self._target, self._places = target, places
        self._bounds = Bounds(target.replicas.count)
        self._rows = 1
        self.items: dict[int, Item] = {}
        self.measurements: list[Node] = []

    def start(
        self,
        layout: Sequence[tf.Tensor],
        inputs: Sequence[tf.Tensor],
        sample: Sample,
        has_fixed_rows: bool,
        fixes_lengths: bool,
    ) -> list[Item]:
        known: dict[tuple[int, int], Size] = {}
        self._rows = 1 if sample.rows is None else sample.sizes[sample.rows]
        typicals = Layout(0, 0, self._rows, sample.total_rows, 1, self._rows)
        numbers = dict(zip(Layout._fields, typicals, strict=True))
        scalars: dict[str, Size] = {
            name: tasks.measured(functools.partial(_scalar, tensor), numbers[name])
            for name, tensor in zip(Layout._fields, layout, strict=False)
        }
        for index, (axes, typical) in enumerate(zip(sample.classes, sample.sizes, strict=True)):
            if index == sample.rows:
                make = functools.partial(_scalar, Layout(*layout).held)
                size = typical if has_fixed_rows else tasks.measured(make, typical, 1)
                scalars["held"] = size
            elif fixes_lengths:
                size = typical
            else:
                place, axis = min(axes)
                make = functools.partial(_length, inputs[place], axis)
                size = tasks.measured(make, typical, min(typical, 1))
            known |= dict.fromkeys(axes, size)
        for tensor, size in zip(layout, scalars.values(), strict=True):
            self.items[id(tensor)] = Item((), tensor.dtype, tensor, folding.as_entries(size))
        for place, tensor in enumerate(inputs):
            given = [known.get((place, axis)) for axis in range(tensor.shape.rank or 0)]
            dims = self._dims(tensor, given if tensor.shape.rank is not None else None, ())
            self.items[id(tensor)] = Item(dims, tensor.dtype, tensor, from_batch=True)
        return [self.items[id(tensor)] for tensor in inputs]

    def item(self, tensor: tf.Tensor) -> Item:
        """Returns a tensor's item. Constants and captured tensors are described on first use."""
        if (item := self.items.get(id(tensor))) is None:
            is_variable = tensor.dtype == tf.resource
            dims = () if is_variable else self._dims(tensor, None, ())
            item = self.items[id(tensor)] = Item(
                dims, tensor.dtype, tensor, None, False, is_variable
            )
            if tensor.op.type == "Const" and folding.is_small_integer(tensor.dtype, dims):
                item.entries = folding.as_entries(tf.make_ndarray(tensor.op.get_attr("value")))
        return item

    def run(self, flow: Flow, groups: Sequence[Sequence[Node]]) -> list[Task]:
        awaited = {earlier for node in flow.nodes for earlier in node.after}
        found = []
        for group, nodes in enumerate(groups):
            for node in nodes:
                inputs = list(map(self.item, node.inputs))
                is_free = node.is_pure and not node.after and node not in awaited
                if not is_free or not self._needs_no_task(node, inputs):
                    found.append(task := Task(node.type, inputs, [], group, node, is_free=is_free))
                    self._describe(task, node)
        return found

    def _needs_no_task(self, node: Node, inputs: list[Item]) -> bool:
        outputs = node.op.outputs
        hides_offset = node.type == "XlaOptimizationBarrier" and node.inputs[0].op.type == "Const"
        if node.type in op_facts.ALIASES or hides_offset:
            for tensor, item in zip(outputs, inputs, strict=True):
                self.items[id(tensor)] = item
            return True
        if not folding.may_fold(node.op):
            return False
        if is_measurement := node.type in op_facts.MEASURES:
            if not all(tasks.are_exact(item.dims) for item in inputs):
                return False
        elif any(item.entries is None for item in inputs):
            return False
        if (results := tasks.described(folding.evaluated, node.op, inputs)) is None:
            return False
        for tensor, entries in zip(outputs, results, strict=True):
            self.items[id(tensor)] = Item(entries.shape, tensor.dtype, tensor, entries)
        self.measurements += [node] if is_measurement else []
        return True

    def _describe(self, task: Task, node: Node) -> None:
        outputs = node.op.outputs
        known: Sequence[_Known] = [None] * len(outputs)
        if node.bodies:
            known = self._through_bodies(task, node)
        elif not all(map(op_facts.is_static, outputs)):
            known = self._shapes(informed := self._bounds.informed(task), node) or known
            pairs = zip(known, self._bounds.shapes(informed) or (), strict=False)
            known = list(itertools.starmap(_completed, pairs)) or known
        place = self._places.get(node)
        is_open = node.type in op_facts.PYTHON_CALLS or (place and place.reason == OF_THE_DATA)
        is_open = is_open or op_facts.selects_by_value(node.op)
        shapes = [
            self._dims(tensor, dims, task.inputs, node if is_open else None)
            for tensor, dims in zip(outputs, known, strict=True)
        ]
        from_batch = any(item.from_batch or not _is_fixed(item) for item in task.inputs)
        from_variables = any(item.from_variables for item in task.inputs)
        task.outputs = [
            Item(dims, tensor.dtype, tensor, None, from_batch, from_variables)
            for tensor, dims in zip(outputs, shapes, strict=True)
        ]
        for index, item in enumerate(task.outputs) if node.twin_of else ():
            item.weight = node.twin_of, index
        task.operations = _operations(task)
        self._bounds.note(task)
        self.items.update(zip(map(id, outputs), task.outputs, strict=True))

    def _through_bodies(self, task: Task, node: Node) -> Sequence[_Known]:
        """Prices the bodies, and returns guesses for the shapes of the outputs."""
        arguments = task.inputs[len(node.inputs) - len(node.arguments) :]
        for body in node.bodies:
            self.items.update(zip(map(id, body.inputs), arguments, strict=True))
            outer, self.measurements = self.measurements, []
            inside, self.measurements = self.run(body, [body.nodes]), outer
            results = list(map(self.item, body.outputs))
            lanes = Lanes([Lane.XLA if self._target.config.for_xla else Lane.PLAIN], Lane.XLA)
            task.scratch = max(task.scratch, footprint(inside, results, lanes).scratch)
        return [list(map(_inexact, item.dims)) for item in results]

    def _shapes(self, task: Task, node: Node) -> Sequence[_Known] | None:
        inputs, count = task.inputs, self._target.replicas.count
        if mark := node.exchange:
            rows = {"scatter": 1, "stack": count}.get(mark.kind)
            shapes = [list(item.dims) for item in inputs]
            for dims in filter(None, shapes) if mark.kind != "sum" else ():
                many = count if mark.kind == "gather" else 1
                dims[0] = rows or many * _inexact(dims[0])
            return shapes
        if node.type in op_facts.ALIASES:
            return [item.dims for item in inputs]
        if node.type == "ReadVariableOp":
            handle = self._target.resources.get(id(node.inputs[0]))
            variable = None if handle is None else distributed_variable(handle)
            if isinstance(variable, ShardedVariable):
                return [list(map(tasks.guessed, variable.longest_block))]
        if node.type == "Reshape" and inputs[1].entries is not None:
            asked = list(inputs[1].entries.flat)
            rest = sizes.product(size for size in asked if size != -1)
            missing = sizes.quotient(sizes.product(inputs[0].dims), rest)
            missing = missing or tasks.guessed(inputs[0].count // max(sizes.estimate(rest), 1))
            return [[missing if size == -1 else size for size in asked]]
        if node.type == "Range":
            start, limit, step = map(self._integer, node.inputs, inputs)
            if start is not None and limit is not None and step == 1:
                return [[limit - start]] if sizes.is_never_negative(limit - start) else None
        return _by_labels(task)

    def _integer(self, tensor: tf.Tensor, item: Item) -> Size | None:
        """Returns a scalar's value if it is a known size, even if it was cast to a float."""
        if item.entries is not None:
            return item.entries.item()
        if tensor.op.type == "Const":
            return (
                int(value) if (value := float(tf.get_static_value(tensor))).is_integer() else None
            )
        is_cast = tensor.op.type == "Cast" and tensor.dtype in (tf.float32, tf.float64)
        return self._integer(whole := tensor.op.inputs[0], self.item(whole)) if is_cast else None

    def _dims(
        self, tensor: tf.Tensor, known: _Known, inputs: Sequence[Item], cause: Node | None = None
    ) -> tuple[Size, ...]:
        """Returns a tensor's sizes, with guesses for those that are not `known`.

        `cause` is the node, if any, that takes the unknown sizes from the batch's values.
        """

        def guessed(typical: int) -> Size:
            return (
                tasks.bounded(typical, cause, is_bound=False) if cause else tasks.guessed(typical)
            )

        if tensor.dtype in (tf.resource, tf.variant):
            return ()
        shape = tensor.shape
        if known is None or shape.rank not in (None, len(known)):
            if shape.rank is None:  # Two guesses, so that no rule takes it for a known size.
                count = max((item.count for item in inputs), default=1)
                return guessed(count), tasks.guessed(1)
            known = [None] * shape.rank
        dims: list[Size] = []
        for axis, (size, own) in enumerate(zip(known, shape if shape.rank else known, strict=True)):
            if (size := size if own is None else own) is None:
                alike = (i.dims[axis] for i in inputs if axis < len(i.dims))
                typical = [sizes.estimate(n) for n in alike if not isinstance(n, int)]
                size = guessed(max(typical, default=self._rows))
            dims.append(at_most(size))
        return tuple(dims)


def _by_labels(task: Task) -> Sequence[_Known] | None:
    if (signature := task.signature) is None:
        return None
    extents: dict[Hashable, Size] = {}
    for item, labels in zip(task.inputs, signature.inputs, strict=False):
        for size, label in zip(item.dims, labels, strict=False):
            extents[label] = _common(extents.get(label, size), size)
    for index, labels in signature.size_inputs.items():
        if (entries := task.inputs[index].entries) is not None:
            extents = dict(zip(labels, entries.flat, strict=False)) | extents
    extents.pop(None, None)
    shapes = signature.shapes or [None] * len(signature.outputs)
    return [
        [
            extents.get(label) if size is None else size
            for size, label in zip(shape or [None] * len(labels), labels, strict=True)
        ]
        for labels, shape in zip(signature.outputs, shapes, strict=True)
    ]


def _common(first: Size, second: Size) -> Size:
    """Returns the size of an axis that two operands share, of which either may turn out to be 1."""
    if first == second or isinstance(first, int) or isinstance(second, int):
        return second if isinstance(second, int) else first
    exact = [size for size in (first, second) if tasks.are_exact([size])]
    # A step that works for any batch cannot count on the batch's size to be 1.
    return exact[0] if len(exact) == 1 else _inexact(max(first, second, key=sizes.estimate))


def _inexact(size: Size) -> Size:
    """Returns a size like `size` that no rewriting relies on."""
    return tasks.guessed(sizes.estimate(size)) if tasks.are_exact([size]) else size


def _completed(known: _Known, bounds: Sequence[Size]) -> _Known:
    if known is None or len(known) != len(bounds):
        return known or bounds
    return [most if size is None else size for size, most in zip(known, bounds, strict=True)]


def _operations(task: Task) -> int:
    is_product = any(word in task.type for word in ("MatMul", "Einsum", "Conv"))
    if not is_product or task.signature is None or not task.signature.is_heavy:
        return 0
    if "Conv" in task.type:  # Each element of the narrower side meets a slice of the filter.
        is_for_filter = "Filter" in task.type
        kernel = task.outputs[0] if is_for_filter else task.inputs[1]
        result = task.inputs[2] if "Backprop" in task.type else task.outputs[0]
        return 2 * result.count * kernel.count // max(sizes.estimate(result.dims[-1]), 1)
    extents = {
        label: sizes.estimate(size)
        for item, labels in zip(task.inputs, task.signature.inputs, strict=False)
        for label, size in zip(labels, item.dims, strict=False)
        if label is not None
    }
    return 2 * math.prod(extents.values())


def _is_fixed(item: Item) -> bool:
    return item.entries is None or all(isinstance(entry, int) for entry in item.entries.flat)


def _scalar(tensor: tf.Tensor, sizer: Sizer) -> tf.Tensor:
    return tensor


def _length(tensor: tf.Tensor, axis: int, sizer: Sizer) -> tf.Tensor:
    return tf.shape(tensor)[axis]
