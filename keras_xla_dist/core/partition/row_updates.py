"""Gives an optimizer a dense gradient for a table, without ever making that gradient.

A gradient from slices is a background, zero at first, with a few rows overwritten. Elementwise
arithmetic keeps that form, so it is repeated on the background and on the rows. A write to a
variable takes the result in that form, and the dense operations end up unused.
"""

import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.partition import shards, slices
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.copying import copy_op
from keras_xla_dist.core.partition.values import Source, Split, Value, value_of

# The inputs that make the result zero by being zero.
_ZERO_IF_ANY = {"Mul": (0, 1), "RealDiv": (0,), "DivNoNan": (0,)} | dict.fromkeys(
    ("Identity", "Cast", "Neg", "Abs", "Square", "Sqrt", "Sign"), (0,)
)
_ELEMENTWISE = frozenset(_ZERO_IF_ANY) | {"AddV2", "Sub", "Maximum", "Minimum", "Rsqrt", "Pow"}


@dataclasses.dataclass(frozen=True)
class Rows:
    """A table that equals `background`, or zero, except at `indices`."""

    dense: tf.Tensor
    indices: tf.Tensor
    values: tf.Tensor  # Equal wherever an index repeats.
    is_first: tf.Tensor
    background: tf.Tensor | None = None
    # While the table is linear in the gradient: slices that add up to it, which need no sorting.
    addends: tf.IndexedSlices | None = None


def begin(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """The rule for a note on a dense gradient, and the values and indices that it is made of."""
    dense, values, indices = (value.tensor for value in inputs)
    # The lookup has noted any that are out of range, and its step will change nothing.
    indices = tf.clip_by_value(indices, 0, dense.shape[0] - 1)
    if split := builder.shards.get(inputs[0].shape):
        block = _own_block(values, indices, split, inputs[0].integer_shape)
        return [value_of(block, split, Source.BATCH, inputs[0].shape), *inputs[1:]]
    addends = tf.IndexedSlices(values, indices) if builder.replicas.scatters_in_order else None
    builder.row_updates[id(dense)] = Rows(
        dense, *slices.sum_repeats(indices, values), addends=addends
    )
    return inputs


def follow(builder: Builder, op: tf.Operation) -> tf.Tensor | None:
    """Repeats a new operation on rows. Returns what replaces its result, if anything does."""
    if op.type not in _ELEMENTWISE and op.type != "Sum":
        return None
    operands: list[Rows | None] = [builder.row_updates.get(id(tensor)) for tensor in op.inputs]
    first = next((rows for rows in operands if rows), None)
    if first is None:
        return None
    output = op.outputs[0]
    if op.type == "Sum":
        if first.background is not None or output.shape.num_elements() != 1:
            return None
        return tf.reshape(
            tf.reduce_sum(slices.only_rows(first.is_first, first.values)), output.shape
        )

    shape = first.dense.shape
    fits = all(
        rows.indices is first.indices if rows else t.shape == shape or t.shape.num_elements() == 1
        for rows, t in zip(operands, op.inputs, strict=True)
    )
    if fits and output.shape == shape:
        builder.row_updates[id(output)] = _repeat_on_rows(op, operands, first)
    return None


def write(
    builder: Builder, op_type: str, tensors: Sequence[tf.Tensor], gate: tf.Tensor | None
) -> tf.Operation | None:
    """Makes a variable assignment from rows. Returns None if its value has no such form."""
    handle, value = tensors
    rows: Rows | None = builder.row_updates.get(id(value))
    if rows is None:
        return None

    def gated(new: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
        return new if gate is None else tf.where(gate, new, otherwise)

    values, background, zero = rows.values, rows.background, tf.zeros((), value.dtype)
    if op_type != "AssignVariableOp" and background is None:
        is_add = op_type == "AssignAddVariableOp"
        scatter = tf.raw_ops.ResourceScatterAdd if is_add else tf.raw_ops.ResourceScatterSub
        updates = rows.addends or tf.IndexedSlices(
            slices.only_rows(rows.is_first, values), rows.indices
        )
        return scatter(
            resource=handle, indices=updates.indices, updates=gated(updates.values, zero)
        )
    old = tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)
    old_rows = tf.gather(old, rows.indices)
    if op_type == "AssignVariableOp":
        background = tf.zeros_like(value) if background is None else background
    else:
        combine = tf.add if op_type == "AssignAddVariableOp" else tf.subtract
        values, background = combine(old_rows, values), combine(old, background)
    values, background = gated(values, old_rows), gated(background, old)
    # Always true. It makes XLA read the old rows before the pass over the table, which can then
    # work in place.
    rows_are_read = ~(tf.reduce_sum(values[:1]) > math.inf)
    background = tf.where(rows_are_read, tf.broadcast_to(background, value.shape), zero)
    new = tf.tensor_scatter_nd_update(background, rows.indices[:, None], values)
    return tf.raw_ops.AssignVariableOp(resource=handle, value=new)


def _own_block(values: tf.Tensor, indices: tf.Tensor, split: Split, shape: list[int]) -> tf.Tensor:
    """Adds up the slices that fall into this replica's block of a table."""
    if split.axis:
        return shards.own_block(
            tf.math.unsorted_segment_sum(values, indices, shape[0]), split, shape
        )
    own, held = tf.cast(indices, tf.int32) - split.blocks.start(), split.blocks.held()
    block = tf.math.unsorted_segment_sum(values, tf.where(own < held, own, -1), held)
    return tf.compat.v1.placeholder_with_default(block, [None, *shape[1:]])


def _repeat_on_rows(op: tf.Operation, operands: list[Rows | None], first: Rows) -> Rows:
    values, backgrounds = [], []
    for rows, tensor in zip(operands, op.inputs, strict=True):
        if rows is None:
            is_table = tensor.shape == first.dense.shape
            values.append(tf.gather(tensor, first.indices) if is_table else tensor)
            backgrounds.append(tensor)
        else:
            values.append(rows.values)
            zero = rows.background is None
            backgrounds.append(tf.zeros((), tensor.dtype) if zero else rows.background)
    deciding = (operands[index] for index in _ZERO_IF_ANY.get(op.type, ()))
    is_zero = any(rows and rows.background is None for rows in deciding)
    background = None if is_zero else copy_op(op, backgrounds).outputs[0]
    results = copy_op(op, values).outputs[0]
    return Rows(
        op.outputs[0], first.indices, results, first.is_first, background, _addends(op, operands)
    )


def _addends(op: tf.Operation, operands: list[Rows | None]) -> tf.IndexedSlices | None:
    """Applies `op` to each slice, if it only scales its one table."""
    (index, rows), *others = [(index, rows) for index, rows in enumerate(operands) if rows]
    factors = [tensor for tensor, table in zip(op.inputs, operands, strict=True) if not table]
    is_scaling = op.type in ("Mul", "RealDiv", "Neg", "Identity") and index in _ZERO_IF_ANY[op.type]
    if not is_scaling or others or rows.addends is None or any(t.shape.rank for t in factors):
        return None
    inputs = [*factors[:index], rows.addends.values, *factors[index:]]
    return tf.IndexedSlices(copy_op(op, inputs).outputs[0], rows.addends.indices)
