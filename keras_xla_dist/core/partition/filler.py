"""Keeps filler out of results: the one row of an idle replica, and those that pad a short batch."""

from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.partition import exchange, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import Blocks, Reduction, Split, Value


def masked(builder: Builder, value: Value, reduction: Reduction = "sum") -> tf.Tensor:
    """Returns a split value's block, with any padding made to count for nothing."""
    split = value.split
    assert split is not None
    if not split.blocks.is_padded:
        return value.tensor

    def select() -> tf.Tensor:
        return tf.where(_real_rows(builder, value, split), value.tensor, neutral(value, reduction))

    key = "masked", value.tensor.ref(), reduction
    if key not in builder.memory:
        builder.memory[key] = sizes.within(value.graph, select)
    return builder.memory[key]


def to_mask(blocks: Blocks, operands: Sequence[tuple[int, Value]]) -> list[int]:
    """Chooses among numbered operands, of which any one makes a row vanish by being zero.

    Zero times a copy of a real row is zero, unless that row spoils the result anyway.
    """
    assert blocks.padding is not None
    if not blocks.padding.stays_copy:
        return [index for index, _ in operands]
    return [min(reversed(operands), key=lambda pair: pair[1].typical_bytes)[0]]


def without_idle(blocks: Blocks, term: tf.Tensor, reduction: Reduction = "sum") -> tf.Tensor:
    """Finishes a term that was made from `masked` operands."""
    return term if blocks.is_padded else without_filler(blocks, term, reduction)


def without_filler(blocks: Blocks, term: tf.Tensor, reduction: Reduction = "sum") -> tf.Tensor:
    """Makes the term of a replica that holds only filler count for nothing."""
    if blocks.is_real is None:
        return term
    if reduction in ("max", "min"):
        return tf.where(blocks.is_real(), term, neutral(term, reduction))
    return exchange.only_if(blocks.is_real, term, int(reduction in ("prod", "all")))


def neutral(like: Value | tf.Tensor, reduction: Reduction) -> tf.Tensor:
    dtype = like.dtype
    if reduction not in ("max", "min"):
        return (tf.ones if reduction in ("prod", "all") else tf.zeros)((), dtype)
    ends = (-float("inf"), float("inf")) if dtype.is_floating else (dtype.min, dtype.max)
    return tf.constant(ends[reduction == "min"], dtype)


def _real_rows(builder: Builder, value: Value, split: Split) -> tf.Tensor:
    """Returns booleans that broadcast to the block, and are false at its padding."""
    inner, later_axes = split.inner(value.dims[split.axis]), value.rank - split.axis - 1
    assert inner is not None and split.blocks.padding is not None
    key = "real rows", value.graph, split.outer, inner, later_axes
    if key not in builder.memory:
        is_real = tf.range(split.blocks.held()) < split.blocks.padding.real
        if (split.outer, inner) != (1, 1):
            repeats = [sizes.as_tensor(split.outer), 1, sizes.as_tensor(inner)]
            is_real = tf.tile(is_real[None, :, None], repeats)
        builder.memory[key] = tf.reshape(is_real, [-1] + [1] * later_axes)
    return builder.memory[key]
