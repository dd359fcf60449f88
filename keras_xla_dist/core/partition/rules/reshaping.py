"""Holds the rules for operations that rearrange or repeat axes, or make a tensor from a shape."""

import dataclasses
from collections.abc import Hashable, Sequence

import tensorflow as tf

from keras_xla_dist.core.partition import emitting, folding, moves, signatures, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.rules import pointers
from keras_xla_dist.core.partition.rules.table import (
    SIGNATURES,
    axes,
    axes_of,
    axis_of,
    broadcast,
    describes,
    rule,
    signature,
)
from keras_xla_dist.core.partition.signatures import Signature
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import NoRule, Split, Value

Dims = Sequence[Size | None]


@rule("Reshape")
def _reshape(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    data, asked = inputs[0], folding.listed(builder, inputs[1])
    rest = sizes.product(size for size in asked if size != -1)
    shape = [sizes.quotient(sizes.product(data.dims), rest) if n == -1 else n for n in asked]
    if tuple(shape) == data.dims:
        return [data]

    def reshaped(source: Split, target: Split) -> Value:
        size = shape[target.axis]
        assert size is not None
        own = [-1 if size is None else size for size in shape]
        own[target.axis] = target.blocks.own_size(size)
        argument = folding.sizes_tensor(builder, own, inputs[1].dtype)
        tensors = [moves.move(builder, data, source), argument]
        return emitting.emit(op, tensors, target, data.source, [shape])[0]

    def remake(target: Split) -> tf.Tensor:
        return reshaped(_matching(target, shape, data.dims), target).tensor

    if data.split:
        value = reshaped(data.split, _matching(data.split, data.dims, shape))
        value.pointer = pointers.carried(data, value)
        return [value]
    if emitting.counts_rows(builder, inputs[1]):
        raise NoRule
    unlabelled = Signature([()], [[None] * len(shape)], shapes=[shape], addends=[0])
    (value,) = signatures.apply(builder, op, inputs, unlabelled)
    if data.remake and value.remake:
        value.remake = remake
        if data.pointer:
            try:
                target = _matching(data.pointer.split, data.dims, shape)
                value.pointer = dataclasses.replace(data.pointer, split=target)
            except NoRule:
                pass
    else:
        value.remake = None
    return [value]


def _matching(split: Split, old: Dims, new: Dims) -> Split:
    """Returns the split of the same elements in another shape."""
    before = [size for size in old[: split.axis] if size is not None]
    start = sizes.product(before) * split.outer
    for axis, size, outer in sizes.divided_among(start, new if len(before) == split.axis else ()):
        if sizes.quotient(size, outer * split.blocks.total):
            return Split(axis, split.blocks, outer)
    raise NoRule


@rule("ExpandDims BroadcastTo Tile")
def _keeping_pointers(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    described = SIGNATURES[op.type](builder, op, inputs)
    values = signatures.apply(builder, op, inputs, described)
    kept = [None if label in described.resized else label for label in described.inputs[0]]
    values[0].pointer = pointers.relabelled(inputs[0], kept, described.outputs[0])
    return values


@describes("ExpandDims")
def _expand(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    labels, axis = axes(inputs[0].rank), axis_of(builder, inputs[1], inputs[0].rank + 1)
    output = [*labels[:axis], None, *labels[axis:]]
    shape = [1 if label is None else None for label in output]
    return Signature([labels], [output], shapes=[shape], addends=[0])


@describes("Squeeze")
def _without_ones(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    data = inputs[0]
    gone = [axis % data.rank for axis in op.get_attr("squeeze_dims")]
    if not gone and not all(isinstance(size, int) for size in data.dims):
        raise NoRule
    gone = gone or [axis for axis, size in enumerate(data.dims) if size == 1]
    if not gone:
        raise NoRule  # An empty list would also drop a block of one row.
    labels = [None if axis in gone else axis for axis in range(data.rank)]
    output = [label for label in labels if label is not None]
    changes = {"squeeze_dims": tf.compat.v1.AttrValue(list={"i": gone})}
    return Signature([labels], [output], addends=[0], changes=changes)


@rule("Squeeze")
def _squeeze(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Sequence[Value]:
    if not op.get_attr("squeeze_dims"):
        if not all(isinstance(size, int) for size in inputs[0].dims):
            builder.ask_for_rows()  # It would drop the rows of a batch of one.
        elif 1 not in inputs[0].dims:
            return inputs
    return _keeping_pointers(builder, op, inputs)


@signature("Transpose ConjugateTranspose")
def _transpose(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    rank = inputs[0].rank
    return Signature([range(rank)], [axes_of(builder, inputs[1], rank)], addends=[0])


@signature("Pack")
def _pack(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    labels = axes(inputs[0].rank)
    axis = op.get_attr("axis") % (len(labels) + 1)
    output = [*labels[:axis], None, *labels[axis:]]
    shape = [len(inputs) if label is None else None for label in output]
    addends = range(len(inputs)) if inputs[0].dtype.is_floating else ()
    return Signature([labels] * len(inputs), [output], shapes=[shape], addends=addends)


@signature("Unpack")
def _unpack(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    labels = axes(inputs[0].rank - 1)
    axis = op.get_attr("axis") % inputs[0].rank
    return Signature([[*labels[:axis], None, *labels[axis:]]], [labels] * len(op.outputs))


@signature("Fill")
def _fill(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    labels = axes(len(folding.listed(builder, inputs[0])))
    return Signature([], [labels], size_inputs={0: labels})


@describes("BroadcastTo")
def _broadcast_to(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    shape = folding.listed(builder, inputs[1])
    labels, own = axes(len(shape)), broadcast(inputs[0].dims)
    return Signature([own], [labels], size_inputs={1: labels}, shapes=[shape])


@describes("Tile")
def _tile(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    dims, counts = inputs[0].dims, folding.listed(builder, inputs[1])
    labels = axes(len(dims))
    own: list[Hashable] = broadcast(dims)
    # Repeating an axis of size 1 is a broadcast. Repeating any other stacks whole batches.
    spread = [label if size == 1 else None for label, size in zip(labels, dims, strict=True)]
    return Signature(
        [own],
        [labels],
        size_inputs={1: spread},
        shapes=[[size * count for size, count in zip(dims, counts, strict=True)]],
        resized=[label for label, count in zip(own, counts, strict=True) if count != 1],
    )
