"""Lets an optimizer treat a table's sparse gradient as dense, without making the dense tensor.

A gradient from slices is a background, zero at first, with a few rows overwritten. Elementwise
arithmetic keeps that form, so it is repeated on the background and on the rows. A write to a
variable takes the result in that form, and the dense operations end up unused.
"""

import dataclasses
import math

import tensorflow as tf

from keras_xla_dist.core.config import Target
from keras_xla_dist.core.graph import marks, op_facts, slices
from keras_xla_dist.core.graph.copying import copy_op
from keras_xla_dist.core.graph.flow import Edit, Node, in_every_body
from keras_xla_dist.core.private.tf_private import tf_private

# The inputs that make the result zero by being zero.
_ZERO_IF_ANY = {"Mul": (0, 1), "RealDiv": (0,), "DivNoNan": (0,)} | dict.fromkeys(
    ("Identity", "Cast", "Neg", "Abs", "Square", "Sqrt", "Sign"), (0,)
)
_ELEMENTWISE = frozenset(_ZERO_IF_ANY) | {"AddV2", "Sub", "Maximum", "Minimum", "Rsqrt", "Pow"}
_SCALINGS = "Mul", "RealDiv", "Neg", "Identity", "SelectV2"


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Stands for a table that equals `background`, or zero, except at `indices`."""

    shape: tf.TensorShape
    indices: tf.Tensor
    values: tf.Tensor  # Equal wherever an index repeats.
    is_first: tf.Tensor
    background: tf.Tensor | None = None
    # While the table is linear in the gradient: slices that add up to it, which need no sorting.
    addends: tf.IndexedSlices | None = None


@in_every_body
def update_by_rows(edit: Edit, target: Target) -> None:
    """Rewrites elementwise arithmetic on a sparse gradient to work on its rows and a background."""
    tables: dict[int, _Rows] = {}  # By the id of the dense tensor.
    for node in edit.flow.nodes:
        operands = [tables.get(id(tensor)) for tensor in node.inputs]
        first = next(filter(None, operands), None)
        if first is None and not isinstance(node.mark, marks.FromSlices):
            continue
        with edit.in_place_of(node):
            if first is None:
                tables[id(node.op.outputs[0])] = _from_slices(node, target)
                edit.replace(node.op.outputs[0], node.inputs[0])
            elif node.type in op_facts.VARIABLE_ASSIGNMENTS:
                edit.replace_effect(node, _write(node, first, target))
            elif node.type == "Sum":
                output = node.op.outputs[0]
                if first.background is None and output.shape.num_elements() == 1:
                    total = tf.reduce_sum(slices.only_rows(first.is_first, first.values))
                    edit.replace(output, tf.reshape(total, output.shape))
            elif _keeps_rows(node, operands, first):
                tables[id(node.op.outputs[0])] = _repeat_on_rows(node, operands, first)


def _from_slices(node: Node, target: Target) -> _Rows:
    dense, values, indices = node.inputs
    addends = tf.IndexedSlices(values, indices) if target.replicas.scatters_in_order else None
    return _Rows(dense.shape, *slices.sum_repeats(indices, values), addends=addends)


def _keeps_rows(node: Node, operands: list[_Rows | None], first: _Rows) -> bool:
    if node.type not in _ELEMENTWISE and not isinstance(node.mark, marks.Gate):
        return False
    return node.op.outputs[0].shape == first.shape and all(
        rows.indices is first.indices
        if rows
        else tensor.shape == first.shape or tensor.shape.num_elements() == 1
        for rows, tensor in zip(operands, node.inputs, strict=True)
    )


def _write(node: Node, rows: _Rows, target: Target) -> tf.Operation:
    handle, values, background = node.inputs[0], rows.values, rows.background
    is_add, zero = node.type == "AssignAddVariableOp", tf.zeros((), values.dtype)
    if node.type == "AssignVariableOp":
        background = zero if background is None else background
    elif background is None:
        scatter = tf.raw_ops.ResourceScatterAdd if is_add else tf.raw_ops.ResourceScatterSub
        updates = rows.addends or tf.IndexedSlices(
            slices.only_rows(rows.is_first, values), rows.indices
        )
        return scatter(resource=handle, indices=updates.indices, updates=updates.values)
    else:
        old = tf.raw_ops.ReadVariableOp(resource=handle, dtype=values.dtype)
        combine = tf.add if is_add else tf.subtract
        values, background = combine(tf.gather(old, rows.indices), values), combine(old, background)
    if target.config.for_xla and target.replicas.have_own_memory:
        # Without the barrier, XLA would read the old rows inside the scatter, from a copy of the
        # whole table.
        (values,) = tf_private.xla.optimization_barrier(values)
    # Always true. It makes XLA read the old rows before the pass over the table, which can then
    # work in place.
    rows_are_read = ~(tf.reduce_sum(values[:1]) > math.inf)
    shape = rows.shape
    if not shape.is_fully_defined():  # The length of a shard depends on the replica.
        shape = tf.shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=values.dtype))
    background = tf.where(rows_are_read, tf.broadcast_to(background, shape), zero)
    new = tf.tensor_scatter_nd_update(background, rows.indices[:, None], values)
    return tf.raw_ops.AssignVariableOp(resource=handle, value=new)


def _zero_if_any(node: Node) -> tuple[int, ...]:
    is_gate_of_addition = isinstance(node.mark, marks.Gate) and node.inputs[2].op.type == "Const"
    return (1,) if is_gate_of_addition else _ZERO_IF_ANY.get(node.type, ())


def _repeat_on_rows(node: Node, operands: list[_Rows | None], first: _Rows) -> _Rows:
    values, backgrounds = [], []
    for rows, tensor in zip(operands, node.inputs, strict=True):
        if rows is None:
            is_table = tensor.shape == first.shape
            values.append(tf.gather(tensor, first.indices) if is_table else tensor)
            backgrounds.append(tensor)
        else:
            values.append(rows.values)
            zero = rows.background is None
            backgrounds.append(tf.zeros((), tensor.dtype) if zero else rows.background)
    deciding = (operands[index] for index in _zero_if_any(node))
    is_zero = any(rows and rows.background is None for rows in deciding)
    return dataclasses.replace(
        first,
        values=copy_op(node.op, values).outputs[0],
        background=None if is_zero else copy_op(node.op, backgrounds).outputs[0],
        addends=_addends(node, operands),
    )


def _addends(node: Node, operands: list[_Rows | None]) -> tf.IndexedSlices | None:
    """Applies the operation to each slice, if it only scales its one table."""
    (index, rows), *others = [(index, rows) for index, rows in enumerate(operands) if rows]
    factors = [tensor for tensor, table in zip(node.inputs, operands, strict=True) if not table]
    is_scaling = node.type in _SCALINGS and index in _zero_if_any(node)
    if not is_scaling or others or rows.addends is None or any(t.shape.rank for t in factors):
        return None
    inputs = [*factors[:index], rows.addends.values, *factors[index:]]
    return tf.IndexedSlices(copy_op(node.op, inputs).outputs[0], rows.addends.indices)
