"""Follows indices that stay within a replica's own rows, so that using them gathers nothing.

Such indices, as from `tf.range(rows)` or `tf.where(mask)`, carry a `Pointer`.
"""

import dataclasses
from collections.abc import Hashable, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph.slices import with_zeros
from keras_xla_dist.core.partition import folding, moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import REPLICATED, Blocks, Pointer, Split, Value


def offset(builder: Builder, blocks: Blocks, size: Size, dtype: tf.DType) -> tf.Tensor:
    """Returns where this replica's block begins, on an axis of `size`."""
    inner = sizes.quotient(size, blocks.total)
    assert inner is not None
    if builder.has_local_sizes:
        return tf.zeros((), dtype)
    return tf.cast(blocks.start(), dtype) * sizes.as_tensor(inner, dtype)


def into(indices: Value, size: Size, is_column: bool) -> Pointer | None:
    """Returns what is known of `indices`, if they point into an axis of `size`."""
    pointer = indices.pointer
    if pointer is None or pointer.size != size:
        return None
    if pointer.is_column != is_column and indices.dims[-1] != 1:
        return None
    return pointer if indices.placement in (REPLICATED, pointer.split) else None


def own_indices(builder: Builder, indices: Value, pointer: Pointer) -> tf.Tensor:
    """Returns this replica's share of `indices`, counted from the start of its block."""
    start = offset(builder, pointer.blocks, pointer.size, indices.dtype)
    if pointer.is_column:
        start = with_zeros(start[None], after=indices.dims[-1] - 1)
    own = moves.move(builder, indices, pointer.split) - start
    if pointer.unclamped is None:
        return own
    # Clamped to the whole axis, padding would point at the last real row.
    last = builder.size_tensor(pointer.blocks.own_size(pointer.size), indices.dtype) - 1
    exact = moves.move(builder, pointer.unclamped, pointer.split) - start
    within = tf.maximum(tf.minimum(exact, last), 0)
    return tf.concat([within[..., :1], own[..., 1:]], -1) if pointer.is_column else within


def own_sizes(builder: Builder, value: Value, pointer: Pointer) -> tf.Tensor:
    """Returns a shape whose first entry is this replica's share of it."""
    entries = folding.entries(builder, value).copy()
    entries.flat[0] = pointer.blocks.own_size(pointer.size)
    return folding.sizes_tensor(builder, entries, value.dtype)


def carried(old: Value, new: Value) -> Pointer | None:
    """Returns the pointer of `new`, which an operation made by only rearranging split indices."""
    pointer = old.pointer
    if pointer is None or pointer.split != old.split or new.split is None:
        return None
    if pointer.is_column and old.dims[-1] != 1:
        return None
    return Pointer(new.split, pointer.blocks, pointer.size)


def relabelled(old: Value, labels: Sequence[Hashable], new: Sequence[Hashable]) -> Pointer | None:
    """Returns the pointer after axes other than the split one are dropped, added or repeated."""
    pointer = old.pointer
    if pointer is None or (pointer.is_column and old.dims[-1] != 1):
        return None
    label = labels[pointer.split.axis]
    if label is None or label not in new:
        return None
    return Pointer(pointer.split.at(list(new).index(label)), pointer.blocks, pointer.size)


def after_elementwise(
    builder: Builder, op: tf.Operation, inputs: Sequence[Value], result: Value
) -> Pointer | None:
    """Returns the pointer of an elementwise result, if its indices still stay within own rows."""
    found = [index for index, value in enumerate(inputs) if value.pointer]
    if len(found) != 1 or result.dtype not in (tf.int32, tf.int64):
        return None
    indices, other = inputs[found[0]], inputs[found[0] - 1]
    pointer = indices.pointer
    assert pointer is not None
    if op.type == "Cast":
        return pointer
    split: Split = pointer.split.at(pointer.split.axis + result.rank - indices.rank)
    pointer = dataclasses.replace(pointer, split=split)
    if pointer.is_column:
        return None
    if op.type == "Mul" and other.entries is not None and other.entries.size == 1:
        stride = other.entries.item()
        is_stride = stride != 0 and sizes.is_never_negative(stride)
        return dataclasses.replace(pointer, size=pointer.size * stride) if is_stride else None
    # TensorFlow's gradient of a batched gather adds indices that lie within one row.
    is_within_row = op in builder.recording.within_row_ops
    return pointer if op.type == "AddV2" and is_within_row else None
