"""Holds the rules for operations that gather and scatter by index.

Indices that are known to stay within a replica's own rows (see `pointers`) need no exchange.
"""

from collections.abc import Hashable

import tensorflow as tf

from keras_xla_dist.core.partition import emitting, folding, moves, signatures, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.emitting import Known
from keras_xla_dist.core.partition.rules import pointers
from keras_xla_dist.core.partition.rules.table import attribute, axis_of, describes, rule, signature
from keras_xla_dist.core.partition.signatures import Signature
from keras_xla_dist.core.partition.values import (
    REPLICATED,
    NoRule,
    Pointer,
    Reduction,
    Source,
    Split,
    Value,
    highest_source,
)

_SEGMENTS: dict[str, Reduction] = {
    "UnsortedSegmentSum": "sum",
    "UnsortedSegmentProd": "prod",
    "UnsortedSegmentMax": "max",
    "UnsortedSegmentMin": "min",
}


def _named(name: str, count: int) -> list[Hashable]:
    return [(name, axis) for axis in range(count)]


@rule("Range")
def _range(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    start, limit, step = (folding.listed(builder, value)[0] for value in inputs)
    if step != 1 or not sizes.is_never_negative(limit - start):
        raise NoRule
    length, dtype = limit - start, op.outputs[0].dtype
    rows = builder.split_of([length]) or (
        Split(0, builder.rows) if length == builder.rows.total else None
    )

    def remake(split: Split) -> tf.Tensor:
        if (inner := split.inner(length)) is None:
            raise NoRule
        positions = tf.cast(moves.own_positions(builder, split, inner), dtype)
        return emitting.with_unknown_size(positions + sizes.as_tensor(start, dtype), 0)

    if builder.has_local_sizes and rows and start == 0:
        (value,) = emitting.emit(op, [v.tensor for v in inputs], rows, Source.BATCH, [[length]])
    else:
        (value,) = emitting.run_whole(builder, op, inputs, [[length]])
        value.remake = remake if value.placement is REPLICATED else None
    if rows and start == 0:
        value.pointer = Pointer(rows, rows.blocks, length)
    return [value]


def _shared_axes(op: tf.Operation, indices: Value) -> int:
    shared = op.get_attr("batch_dims")
    return shared + indices.rank if shared < 0 else shared


@describes("GatherV2")
def _picks(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    table, indices = inputs[:2]
    axis, shared = axis_of(builder, inputs[2], table.rank), _shared_axes(op, indices)
    labels, picks = _named("table", table.rank), _named("indices", indices.rank - shared)
    labels[axis] = None
    return Signature(
        [labels, labels[:shared] + picks],
        [labels[:axis] + picks + labels[axis + 1 :]],
        shapes=[[*table.dims[:axis], *indices.dims[shared:], *table.dims[axis + 1 :]]],
    )


@rule("GatherV2")
def _gather(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    (table, indices), described = inputs[:2], _picks(builder, op, inputs)
    axis, shared = axis_of(builder, inputs[2], table.rank), _shared_axes(op, indices)
    pointer = pointers.into(indices, table.dims[axis], is_column=False)
    if pointer and not shared and table.placement == Split(axis, pointer.blocks):
        tensors = [table.tensor, pointers.own_indices(builder, indices, pointer), inputs[2].tensor]
        split = pointer.split.at(axis + pointer.split.axis)
        return _by_pointer(op, inputs, tensors, split, *described.shapes)
    return signatures.apply(
        builder, op, _beside(builder, table, indices, shared) + inputs[2:], described
    )


def _beside(builder: Builder, table: Value, indices: Value, shared: int) -> list[Value]:
    """Splits indices that pick rows from the whole batch, so that the picked rows are split."""
    if (
        table.split
        and not shared
        and not builder.has_local_sizes
        and indices.placement is REPLICATED
    ):
        split = builder.split_of(indices.shape)
        if split and table.split.axis == 0:
            return [table, moves.placed(builder, indices, split)]
    return [table, indices]


@signature("ResourceGather")
def gather_from_variable(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    rank, picks = op.outputs[0].shape.rank, _named("indices", inputs[1].rank)
    if op.get_attr("batch_dims") or rank is None:
        raise NoRule
    return Signature([(), picks], [picks + [None] * (rank - len(picks))])


@describes("GatherNd")
def _points(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    table, indices = inputs
    depth = _depth(indices)
    shape = [*indices.dims[:-1], *table.dims[depth:]]
    picks, rest = _named("indices", indices.rank - 1), _named("table", table.rank - depth)
    return Signature([[None] * depth + rest, [*picks, None]], [picks + rest], shapes=[shape])


@rule("GatherNd")
def _gather_nd(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    (table, indices), described = inputs, _points(builder, op, inputs)
    pointer = pointers.into(indices, table.dims[0], is_column=True)
    if pointer and table.placement == Split(0, pointer.blocks):
        tensors = [table.tensor, pointers.own_indices(builder, indices, pointer)]
        return _by_pointer(op, inputs, tensors, pointer.split, *described.shapes)
    return signatures.apply(builder, op, inputs, described)


@describes(" ".join(_SEGMENTS))
def _into_segments(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    data, ids, count = inputs
    shape = [*folding.listed(builder, count), *data.dims[ids.rank :]]
    picks, rest = _named("ids", ids.rank), _named("data", data.rank - ids.rank)
    return Signature(
        [picks + rest, picks], [[None, *rest]], _SEGMENTS[op.type], shapes=[shape], maskable=[0]
    )


@rule(" ".join(_SEGMENTS))
def _segments(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    (data, ids, count), described = inputs, _into_segments(builder, op, inputs)
    if pointer := pointers.into(ids, folding.listed(builder, count)[0], is_column=False):
        own = [
            moves.move(builder, data, pointer.split),
            pointers.own_indices(builder, ids, pointer),
        ]
        tensors = [*own, pointers.own_sizes(builder, count, pointer)]
        return _by_pointer(op, inputs, tensors, Split(0, pointer.blocks), *described.shapes)
    return signatures.apply(builder, op, inputs, described)


@rule("ScatterNd")
def _scatter(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    indices, updates, size = inputs
    shape, depth = folding.listed(builder, size), _depth(indices)
    if pointer := pointers.into(indices, shape[0], is_column=True):
        own = [
            pointers.own_indices(builder, indices, pointer),
            moves.move(builder, updates, pointer.split),
        ]
        tensors = [*own, pointers.own_sizes(builder, size, pointer)]
        return _by_pointer(op, inputs, tensors, Split(0, pointer.blocks), shape)
    picks, rest = _named("indices", indices.rank - 1), _named("updates", len(shape) - depth)
    output = [None] * depth + rest
    reduction: Reduction = "any" if updates.dtype == tf.bool else "sum"
    described = Signature(
        [[*picks, None], picks + rest], [output], reduction, {2: output}, [shape], maskable=[1]
    )
    return signatures.apply(builder, op, inputs, described)


@rule("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin")
def _scatter_into(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    table, indices, updates = inputs
    depth = _depth(indices)
    if pointer := pointers.into(indices, table.dims[0], is_column=True):
        split = Split(0, pointer.blocks)
        tensors = [
            moves.move(builder, table, split),
            pointers.own_indices(builder, indices, pointer),
            moves.move(builder, updates, pointer.split),
        ]
        return _by_pointer(op, inputs, tensors, split, table.dims)
    rest = _named("table", table.rank - depth)
    labels, picks = [None] * depth + rest, [None] * (updates.rank - len(rest))
    return signatures.apply(
        builder, op, inputs, Signature([labels, (), picks + rest], [labels], shapes=[table.dims])
    )


@signature("Bincount DenseBincount")
def _bincount(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    ids, size, weights = inputs
    labels = _named("ids", ids.rank)
    rows = labels[:1] if op.type == "DenseBincount" and ids.rank == 2 else []
    is_weighted = 0 not in weights.dims
    # Weights that turn out to be empty mean none, which is the same only if the ids are empty too.
    may_be_none = weights.dims != ids.dims and not sizes.is_positive(sizes.product(weights.dims))
    if is_weighted and (weights.rank != ids.rank or may_be_none):
        raise NoRule
    is_binary = attribute(op, "binary_output")
    return Signature(
        [labels, (), labels if is_weighted else ()],
        [[*rows, None]],
        "max" if is_binary else "sum",
        shapes=[[*ids.dims[: len(rows)], *folding.listed(builder, size)]],
        maskable=[2] if is_weighted and not is_binary else [],
    )


def _depth(indices: Value) -> int:
    if indices.rank < 2 or not isinstance(depth := indices.dims[-1], int) or not depth:
        raise NoRule
    return depth


def _by_pointer(
    op: tf.Operation, inputs: list[Value], tensors: list[tf.Tensor], split: Split, shape: Known
) -> list[Value]:
    return emitting.emit(op, tensors, split, max(highest_source(inputs), Source.BATCH), [shape])
