"""Rewrites work on the positions that a mask picks into work on all positions.

`tf.boolean_mask` and `tf.where(mask)` give tensors whose size depends on the data. XLA cannot
compile those, and the memory planner cannot divide them. This module follows such picks through a
recorded step, and adds a twin of each operation that works on all positions instead. Wherever the
picks are reduced or scattered back, the twin leaves out the other positions by selection, so what
those hold does not matter. The partitioner then takes these results in place of the step's own.

A selection is rewritten whole or not at all. One with an operation that has no rule stays as it is.
"""

import contextlib
import functools
import heapq
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph import copying, indices, op_facts
from keras_xla_dist.core.partition import filler, folding, sizes
from keras_xla_dist.core.partition.recording import Masked, Recording
from keras_xla_dist.core.partition.rules import SIGNATURES
from keras_xla_dist.core.partition.rules.selections import expression_of
from keras_xla_dist.core.partition.signatures import Signature
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import LOCAL, NoRule, Shape, Value

_ALIASES = op_facts.ALIASES - {"IdentityN"}
_REARRANGING = frozenset({"ExpandDims", "Reshape", "Squeeze", "StridedSlice", "Unpack"})
_GATHERS, _SCATTERS = ("GatherNd", "GatherV2"), ("ScatterNd", "UnsortedSegmentSum")
# These could raise for a value at a position that the step has not picked.
_FUSSY = frozenset(
    "Cholesky InTopKV2 MatrixInverse MatrixSolve MatrixTriangularSolve ReverseSequence".split()
)
_FUSSY_OF_INTEGERS = frozenset("Div FloorDiv FloorMod Mod Pow TruncateDiv TruncateMod".split())
_NO_BUILDER: Any = None  # The rules need none for a replica's own values.


def masked_selections(recording: Recording) -> list[Masked]:
    """Adds the twins to the recorded graph, and returns the selections that they can replace."""
    graph = recording.graph
    if not any(op.type == "Where" for op in graph.get_operations()):
        return []
    live = {op: place for place, op in enumerate(op_facts.live_operations(graph))}
    by_mask: dict[Hashable, list[tf.Operation]] = {}
    for op in live:
        if op.type == "Where" and op.inputs[0].shape.rank:
            by_mask.setdefault(expression_of(op.inputs[0]), []).append(op)
    with tf.init_scope(), graph.as_default():
        found = [_Selection(recording, live, wheres).masked() for wheres in by_mask.values()]
    return list(filter(None, found))


def _positions_have_no_twin() -> tf.Tensor:
    raise NoRule


class _Selection:
    """Follows the picks of one mask through the step, and adds the twins of their operations.

    A picked `Value` has the number of picks as the size of one axis, and its tensor is the twin.
    """

    def __init__(
        self, recording: Recording, live: Mapping[tf.Operation, int], wheres: list[tf.Operation]
    ) -> None:
        self._recording, self._live, self._wheres = recording, live, wheres
        self._values: dict[int, Value] = {}  # By the id of a recorded tensor.
        self._picked: set[int] = set()
        self._positions: set[int] = set()  # The picked tensors that hold positions in the mask.
        self._counted: set[int] = set()  # Integers that follow from the sizes of picks.
        self._stand_ins: dict[int, tf.Tensor] = {}
        self._repeats_products = False
        self._mask = mask = wheres[0].inputs[0]
        self._flags = functools.cache(lambda: tf.reshape(tf.cast(mask, tf.bool), [-1]))
        self._count = sizes.unknown(
            lambda: tf.reduce_sum(tf.cast(self._flags(), tf.int32)), least=0
        )
        self._total = sizes.product(self._value(mask).dims)

    def masked(self) -> Masked | None:
        """Returns the stand-ins for this selection, or None if it must stay as written."""
        recording, graph, live = self._recording, self._recording.graph, self._live
        notes = recording.backward_ops, recording.scaled_ops, *recording.recomputed_blocks
        pending = sorted((live[op], op) for op in self._wheres)
        visited: dict[tf.Operation, None] = {}
        made: set[tf.Operation] = set()
        while pending:
            if (op := heapq.heappop(pending)[1]) in visited:
                continue
            visited[op], first = None, graph.num_operations()
            with contextlib.suppress(NoRule), graph.name_scope(op.name.rpartition("/")[0] or None):
                self._visit(op)
            new = graph.get_operations()[first:] if graph.num_operations() > first else []
            made.update(new)
            for operations in (operations for operations in notes if op in operations):
                operations.update(new)
            followed = (t for t in op.outputs if id(t) in self._picked or id(t) in self._counted)
            for user in (user for t in followed for user in t.consumers() if user in live):
                heapq.heappush(pending, (live[user], user))
        # Under `loss_is_scaled`, a count means a replica's own on a tape, and all replicas' off it.
        is_mixed = len({op in recording.scaled_ops for op in visited}) > 1
        if is_mixed or self._still_picks(visited, made):
            return None
        return Masked(self._stand_ins, self._repeats_products)

    def _still_picks(self, visited: Iterable[tf.Operation], made: set[tf.Operation]) -> bool:
        """Returns whether something needs the step's own picks, in spite of the stand-ins."""
        graph = self._recording.graph
        results, effects = set(map(id, graph.outputs)), set(graph.control_outputs)
        needed = dict.fromkeys(visited, False)
        for op in reversed(needed):
            own = [tensor for tensor in op.outputs if id(tensor) not in self._stand_ins]
            users = (user for tensor in own for user in tensor.consumers())
            needed[op] = (
                op in effects
                or any(id(tensor) in results for tensor in own)
                or any(needed.get(user, user in self._live or user in made) for user in users)
            )
        return any(needed[op] for op in self._wheres)

    def _value(self, tensor: tf.Tensor) -> Value:
        if id(tensor) not in self._values:
            is_reshaped = tensor.op.type == "Reshape"
            asked = self._value(tensor.op.inputs[1]).entries if is_reshaped else None
            numbers = () if asked is None else asked.flat
            known = [n if isinstance(n, int) and n > 0 else None for n in numbers]
            dims = self._dims(tensor, known)
            value = self._values[id(tensor)] = Value(lambda: tensor, LOCAL, dims, tensor.dtype)
            if folding.is_small_integer(tensor.dtype, dims):
                value.entries = self._entries(tensor)
        return self._values[id(tensor)]

    def _entries(self, tensor: tf.Tensor) -> np.ndarray:
        op = tensor.op
        if op.type == "Const":
            return folding.as_entries(tf.make_ndarray(op.get_attr("value")))
        if folding.may_fold(op) and (results := self._folded(op)):
            return results[tensor.value_index]
        entries = np.empty(tensor.shape, object)
        for at in np.ndindex(entries.shape):
            entries[at] = sizes.unknown(lambda at=at: tensor[at] if at else tensor)  # type: ignore[misc]
        return entries

    def _folded(self, op: tf.Operation) -> list[np.ndarray] | None:
        return folding.evaluated(_NO_BUILDER, op, list(map(self._value, op.inputs)))

    def _dims(self, tensor: tf.Tensor, known: Sequence[Size | None]) -> Shape | None:
        """Measures the sizes that neither `known` nor the static shape of `tensor` gives."""
        if tensor.shape.rank is None:
            return None

        def size_of(axis: int) -> Size:
            size = known[axis] if axis < len(known) else None
            size = tensor.shape[axis] if size is None else size
            return sizes.unknown(lambda: tf.shape(tensor)[axis], least=0) if size is None else size

        return tuple(map(size_of, range(tensor.shape.rank)))

    def _has_count(self, size: Size | None) -> bool:
        return size is not None and sizes.unknowns(self._count) <= sizes.unknowns(size)

    def _axis(self, dims: Sequence[Size | None]) -> int:
        """Returns the one axis that has the picks, each perhaps as a run of several entries."""
        axes = [axis for axis, size in enumerate(dims) if self._has_count(size)]
        inner = sizes.quotient(dims[axes[0]] or 0, self._count) if len(axes) == 1 else None
        if inner is None or self._has_count(inner):
            raise NoRule
        return axes[0]

    def _full(self, size: Size) -> Size:
        """Returns what a size would be if all positions were picked."""
        if not self._has_count(size):
            return size
        self._axis([size])
        return self._total * (sizes.quotient(size, self._count) or 0)

    def _vector(self, numbers: Iterable[Size], dtype: tf.DType = tf.int32) -> tf.Tensor:
        return folding.tensor_of(
            folding.as_entries([*map(self._full, numbers)]), dtype, sizes.as_tensor
        )

    def _pick(self, recorded: tf.Tensor, twin: tf.Tensor | None, dims: Shape | None) -> None:
        """Notes a picked tensor. Without a twin, it holds positions."""
        if dims is None:
            raise NoRule
        self._axis(dims)
        make = _positions_have_no_twin if twin is None else lambda: twin
        self._values[id(recorded)] = Value(make, LOCAL, dims, recorded.dtype)
        self._picked.add(id(recorded))
        self._positions.update([id(recorded)] if twin is None else [])

    def _others_as(self, value: Value, reduction: Any) -> tf.Tensor:
        """Returns the twin of `value`, with the positions that are not picked made neutral."""
        axis, flags = self._axis(value.dims), self._flags()
        if (inner := sizes.quotient(value.dims[axis], self._count)) != 1:
            flags = tf.tile(flags[:, None], self._vector([1, inner or 0]))
        flags = tf.reshape(flags, [-1] + [1] * (value.rank - axis - 1))
        return tf.where(flags, value.tensor, filler.neutral(value, reduction))

    def _visit(self, op: tf.Operation) -> None:
        if op in self._wheres:
            return self._pick(op.outputs[0], None, (self._count, self._mask.shape.rank))
        inputs = list(map(self._value, op.inputs))
        if folding.may_fold(op) and (results := self._folded(op)):
            for tensor, entries in zip(op.outputs, results, strict=True):
                own = folding.tensor_of(entries, tensor.dtype, sizes.as_tensor)
                self._stand_ins[id(tensor)] = own
                self._counted.add(id(tensor))
                self._values[id(tensor)] = Value(
                    functools.partial(tf.convert_to_tensor, own),
                    LOCAL,
                    entries.shape,
                    tensor.dtype,
                    entries=entries,
                )
        elif any(id(tensor) in self._positions for tensor in op.inputs):
            self._on_positions(op, inputs)
        elif op.type in _ALIASES and id(op.inputs[0]) in self._picked:
            self._pick(op.outputs[0], inputs[0].tensor, inputs[0].dims)
        elif op.type == "Reshape" and id(op.inputs[0]) in self._picked:
            dims = self._reshaped(*inputs)
            self._pick(op.outputs[0], tf.reshape(inputs[0].tensor, self._vector(dims)), dims)
        else:
            self._by_labels(op, inputs)

    def _reshaped(self, data: Value, asked: Value) -> Shape:
        numbers = folding.listed(_NO_BUILDER, asked)
        rest = sizes.product(size for size in numbers if size != -1)
        missing = sizes.quotient(sizes.product(data.dims), rest)
        if -1 in numbers and missing is None:
            raise NoRule
        dims = tuple((missing or 0) if size == -1 else size for size in numbers)
        old, new = (sizes.product(one[: self._axis(one)]) for one in (data.dims, dims))
        if old != new:
            raise NoRule
        return dims

    def _on_positions(self, op: tf.Operation, inputs: list[Value]) -> None:
        """Follows the positions to where they gather the picks, or scatter them back."""
        kind, result, rank = op.type, op.outputs[0], self._mask.shape.rank
        if kind in _ALIASES or (kind == "Cast" and result.dtype in (tf.int32, tf.int64)):
            self._pick(result, None, inputs[0].dims)
        elif kind == "SelectV2" and indices.is_shift_of_negatives(op):
            self._pick(result, None, inputs[2].dims)
        elif kind in _REARRANGING and rank == 1 and len(op.outputs) == 1:
            is_reshape = kind == "Reshape"
            dims = self._reshaped(*inputs) if is_reshape else self._labelled(op, inputs)[2][0]
            if None in dims or sizes.product(dims) != self._count:
                raise NoRule
            self._pick(result, None, tuple(dims))
        else:
            self._gather_or_scatter(op, inputs)

    def _gather_or_scatter(self, op: tf.Operation, inputs: list[Value]) -> None:
        if op.type not in (*_GATHERS, *_SCATTERS):
            raise NoRule
        place, data = (0, 1) if op.type == "ScatterNd" else (1, 0)
        rank = self._mask.shape.rank
        points = (self._count, rank) if op.type.endswith("Nd") else (self._count,)
        if id(op.inputs[place]) not in self._positions or inputs[place].dims != points:
            raise NoRule
        if (id(op.inputs[data]) in self._picked) != (op.type in _SCATTERS):
            raise NoRule
        if op.type in _GATHERS:
            self._gather(op, inputs)
        else:
            self._scatter(op, inputs[data], folding.listed(_NO_BUILDER, inputs[2]))

    def _gather(self, op: tf.Operation, inputs: list[Value]) -> None:
        table, axis, mask = inputs[0], 0, self._value(self._mask).dims
        if op.type == "GatherV2":
            if op.get_attr("batch_dims"):
                raise NoRule
            axis = folding.integers(_NO_BUILDER, inputs[2])[0] % table.rank
        before, after = table.dims[:axis], table.dims[axis + len(mask) :]
        whole, covered = table.tensor, (*before, *mask, *after)
        if any(self._margins(table.dims, covered)):
            whole = tf.slice(whole, [0] * table.rank, self._vector(covered))
        dims = (*before, self._count, *after)
        self._pick(op.outputs[0], tf.reshape(whole, self._vector(dims)), dims)

    def _scatter(self, op: tf.Operation, picks: Value, size: list[Size]) -> None:
        if picks.dims[0] != self._count or any(map(self._has_count, size)):
            raise NoRule
        covered = (*self._value(self._mask).dims, *picks.dims[1:])
        whole = tf.reshape(self._others_as(picks, "sum"), self._vector(covered))
        if any(margins := self._margins([*size, *covered[len(size) :]], covered)):
            ends = self._vector(size for margin in margins for size in (0, margin))
            whole = tf.pad(whole, tf.reshape(ends, [-1, 2]))
        self._stand_ins[id(op.outputs[0])] = whole

    @staticmethod
    def _margins(table: Sequence[Size], covered: Sequence[Size]) -> list[Size]:
        """Returns by how much a table is larger than the part of it that the mask covers."""
        margins = [size - part for size, part in zip(table, covered, strict=False)]
        if len(table) != len(covered) or any(isinstance(n, int) and n < 0 for n in margins):
            raise NoRule
        return margins

    def _labelled(
        self, op: tf.Operation, inputs: list[Value]
    ) -> tuple[Signature, Hashable, list[list[Any]]]:
        """Returns how the axes of `op` relate, the label of the picks, and the outputs' sizes."""
        if op.type not in SIGNATURES:
            raise NoRule
        signature = SIGNATURES[op.type](_NO_BUILDER, op, inputs)
        # Each entry is a size, its label, and whether a twin can have all positions there.
        pairs: list[tuple[Size, Hashable, bool]] = []
        for index, (tensor, value) in enumerate(zip(op.inputs, inputs, strict=True)):
            if labels := signature.size_inputs.get(index):
                numbers = folding.listed(_NO_BUILDER, value)
                pairs += [(n, own, True) for n, own in zip(numbers, labels, strict=True) if n != 0]
            elif labels := signature.inputs[index] if index < len(signature.inputs) else ():
                is_picked = id(tensor) in self._picked
                pairs += [(n, own, is_picked) for n, own in zip(value.dims, labels, strict=False)]
            elif id(tensor) in self._picked:
                raise NoRule
        counted = {(size, label) for size, label, _ in pairs if self._has_count(size)}
        if len(counted) != 1:
            raise NoRule
        ((extent, label),) = counted
        if label is None or label in signature.resized:
            raise NoRule
        if any(own == label and (size != extent or not has_twin) for size, own, has_twin in pairs):
            raise NoRule
        extents = {own: size for size, own, _ in reversed(pairs) if own is not None}
        extents = {own: size for own, size in extents.items() if own not in signature.resized}
        given = signature.shapes or [None] * len(signature.outputs)
        shapes = [
            one or [None] * len(own) for one, own in zip(given, signature.outputs, strict=True)
        ]
        known = [
            [extents.get(own) if size is None else size for size, own in zip(*pair, strict=True)]
            for pair in zip(shapes, signature.outputs, strict=True)
        ]
        return signature, label, known

    def _by_labels(self, op: tf.Operation, inputs: list[Value]) -> None:
        dtypes = [tensor.dtype for tensor in (*op.inputs, *op.outputs)]
        is_fussy = op.type in _FUSSY or (op.type in _FUSSY_OF_INTEGERS and dtypes[0].is_integer)
        if is_fussy or tf.string in dtypes or op_facts.is_stateful(op.type):
            raise NoRule
        signature, label, shapes = self._labelled(op, inputs)
        picked = [index for index, tensor in enumerate(op.inputs) if id(tensor) in self._picked]
        tensors = [value.tensor for value in inputs]
        for index in signature.size_inputs:
            value = inputs[index]
            sized = self._vector(folding.listed(_NO_BUILDER, value), value.dtype)
            tensors[index] = sized if value.rank == 1 else tf.reshape(sized, value.integer_shape)
        if (place := indices.place_of_indices(op)) in picked:
            tensors[place] = self._others_as(inputs[place], "sum")  # Such as a label of -100.
        self._repeats_products |= signature.is_heavy
        if all(label in labels for labels in signature.outputs):
            twins = copying.copy_op(op, tensors, signature.changes).outputs
            for recorded, twin, known in zip(op.outputs, twins, shapes, strict=True):
                self._pick(recorded, twin, self._dims(twin, known))
            return
        is_mean = op.type == "Mean" and dtypes[0].is_floating
        reduction = "sum" if is_mean else signature.reduction
        masked = [index for index in picked if index in signature.maskable]
        # The gradient of a maximum must find that very value again, but a twin may round it.
        is_extreme = reduction in ("max", "min") and dtypes[0].is_floating
        if reduction is None or is_extreme or not masked or len(op.outputs) > 1:
            raise NoRule
        for index in masked:
            tensors[index] = self._others_as(inputs[index], reduction)
        if is_mean:
            pairs = zip(inputs[0].dims, signature.inputs[0], strict=True)
            count = sizes.product(size for size, own in pairs if own not in signature.outputs[0])
            wide = tf.cast(tensors[0], tf.float64 if dtypes[0] == tf.float64 else tf.float32)
            total = tf.reduce_sum(wide, tensors[1], op.get_attr("keep_dims"))
            result = tf.cast(total / tf.cast(sizes.as_tensor(count), total.dtype), dtypes[0])
        else:
            result = copying.copy_op(op, tensors, signature.changes).outputs[0]
        self._stand_ins[id(op.outputs[0])] = result
