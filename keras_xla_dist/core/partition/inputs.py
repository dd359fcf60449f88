"""Gives the step's arguments their placements, and prepares its results for the caller.

Dense, ragged and sparse inputs arrive split by rows. A result either keeps a replica's own rows, as
a prediction does, or is made equal on all replicas, as a log is.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import Lengths, WrittenFor
from keras_xla_dist.core.graph import faults
from keras_xla_dist.core.graph.slices import with_zeros
from keras_xla_dist.core.partition import emitting, exchange, folding, moves, sizes, state, uneven
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.rules import pointers
from keras_xla_dist.core.partition.rules.selections import counted_blocks
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    Blocks,
    Pointer,
    Source,
    Split,
    Value,
    local,
    value_of,
)

_SIZES = "batch sizes"


def arguments(builder: Builder, index: int, spec: Any, tensors: Sequence[tf.Tensor]) -> list[Value]:
    """Describes the tensors that make up one leaf of the step's argument."""
    config = builder.config
    if (config.replicas.count == 1 and not builder.splits_rows) or index in config.whole_inputs:
        return [value_of(tensor, REPLICATED, Source.BATCH) for tensor in tensors]
    if not spec.shape.rank and config.written_for is WrittenFor.ONE_DEVICE:
        return [_common_scalar(builder, tensor) for tensor in tensors]
    if config.written_for is WrittenFor.REPLICA or not spec.shape.rank:
        return [local(tensor) for tensor in tensors]
    if isinstance(spec, tf.SparseTensorSpec):
        return _sparse(builder, spec, *tensors)
    if isinstance(spec, tf.RaggedTensorSpec) and len(tensors) > 1:
        values, *splits = tensors
        rows = [builder.rows.total] + [None] * (len(splits) - 1)
        offsets = [_row_splits(builder, *pair) for pair in zip(splits, rows, strict=True)]
        return [_split(builder, values, _blocks_of(builder, values)), *offsets]
    (tensor,) = tensors
    has_rows = index not in config.inputs_with_own_rows
    return [_split(builder, tensor, builder.rows if has_rows else _blocks_of(builder, tensor))]


def results(builder: Builder, values: Sequence[Value]) -> tuple[list[tf.Tensor], bool]:
    """Returns the tensors of one leaf of the result, and whether they hold only own rows."""
    config = builder.config
    is_own = [value.placement in (LOCAL, Split(0, builder.rows)) for value in values]
    keeps_rows = config.returns_rows and (any if builder.has_local_sizes else all)(is_own)
    if keeps_rows and all(value.split for value in values):  # The caller cuts off any padding.
        return [value.tensor for value in values], any(is_own)
    if keeps_rows or not builder.splits_rows:
        builder.rows.refuse_padding()
        return [moves.move(builder, value, LOCAL) for value in values], any(is_own)
    finished = [emitting.one_device_sizes(builder, emitting.with_rows(builder, v)) for v in values]
    finished = [state.settled(builder, v, "logs") if v.placement is LOCAL else v for v in finished]
    return [builder.require_agreement(moves.whole(builder, value)) for value in finished], False


def _blocks_of(builder: Builder, tensor: tf.Tensor) -> Blocks:
    typical = builder.config.typical_rows * 8
    blocks = counted_blocks(
        builder, lambda: tf.shape(tensor)[0], typical, builder.rows.refuse_padding()
    )
    builder.blocks[tensor.ref()] = blocks
    return blocks


def _split(builder: Builder, tensor: tf.Tensor, blocks: Blocks) -> Value:
    shape: list[Size | None] = [blocks.total, *tensor.shape[1:]]
    if None in shape:
        _check_lengths(builder, tf.shape(tensor))
    return value_of(emitting.with_unknown_size(tensor, 0), Split(0, blocks), Source.BATCH, shape)


def _check_lengths(builder: Builder, shape: tf.Tensor) -> None:
    if builder.config.lengths is Lengths.CHECKED:
        problem = (
            "The replicas' batches differ in length, on replicas {} and {}, and the step needs"
        )
        _require_equal(builder, shape[1:], f"{problem} them alike. {uneven.PAD_ALIKE}")


def _common_scalar(builder: Builder, tensor: tf.Tensor) -> Value:
    message = (
        "Replicas {} and {} were given different values of a scalar, which one device could not "
        "be. Give it a batch axis, or write the step for replicas and compile with "
        "`distribute_options=kxd.Options(loss_is_scaled=True)`."
    )
    make = sizes.deferred(lambda: _require_equal(builder, tensor, message))
    return Value(make, REPLICATED, (), tensor.dtype, Source.BATCH)


def _require_equal(builder: Builder, tensor: tf.Tensor, message: str) -> tf.Tensor:
    """Returns the value that all replicas with rows must have."""
    everyones, ids = (
        exchange.stack_replicas(builder, own, "inputs", builder.rows.refuse_padding())
        for own in (tensor, builder.layout.replica_id)
    )
    flags = tf.reshape(tf.not_equal(everyones, everyones[0]), [tf.size(ids), -1])
    differs, guard = tf.cast(tf.reduce_any(flags, 1), tf.int32), builder.guard
    guard.checks.append(faults.Check(message))
    fault = [tf.reduce_max(differs) * len(guard.checks), ids[0], tf.reduce_max(ids * differs)]
    guard.common = faults.first(guard.common, tf.cast(tf.stack(fault), tf.int64))
    return tf.ensure_shape(everyones[0], tensor.shape)


def _row_splits(builder: Builder, splits: tf.Tensor, rows: Size | None) -> Value:
    if builder.has_local_sizes:
        return local(splits)
    lengths = exchange.all_gather(
        builder, splits[1:] - splits[:-1], _SIZES, 0, builder.rows.refuse_padding()
    )
    whole = with_zeros(tf.cumsum(lengths), before=1)
    return value_of(whole, REPLICATED, Source.BATCH, [None if rows is None else rows + 1])


def _sparse(
    builder: Builder, spec: Any, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor
) -> list[Value]:
    blocks, rows = _blocks_of(builder, values), builder.rows
    if None in spec.shape[1:]:
        _check_lengths(builder, shape)

    def size(axis: int) -> Size:
        known = spec.shape[axis]
        return sizes.unknown(lambda: shape[axis], least=0) if known is None else known

    start = pointers.offset(builder, rows, rows.total, tf.int64)
    places = _split(builder, indices + with_zeros(start[None], after=spec.shape.rank - 1), blocks)
    places.pointer = Pointer(Split(0, blocks), rows, rows.total, is_column=True)
    dims = [rows.total, *map(size, range(1, spec.shape.rank))]
    return [places, _split(builder, values, blocks), folding.value_from(builder, dims, tf.int64)]
