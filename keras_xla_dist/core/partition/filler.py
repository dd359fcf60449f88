"""Keeps filler rows out of a step's results.

Filler is a copy of a real row. An idle replica, which has no rows of its own, runs on one filler
row, and a short batch is padded with filler. Before a reduction, filler is replaced by a neutral
value, such as 0 for a sum.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import Blocks, Reduction, Split, Value


def masked(builder: Builder, value: Value, reduction: Reduction = "sum") -> tf.Tensor:
    """Returns a split value's block, with any padding replaced by the reduction's neutral value."""
    split = value.split
    assert split is not None
    if not split.blocks.is_padded:
        return value.tensor

    def select() -> tf.Tensor:
        return tf.where(_real_rows(builder, value, split), value.tensor, neutral(value, reduction))

    return builder.once((value.tensor.ref(), reduction), value.graph, select)


def to_mask(blocks: Blocks, operands: Sequence[tuple[int, Value]]) -> list[int]:
    """Returns the indices of the operands to mask, where zeroing any one makes a row vanish.

    While the padding is a copy of a real row, masking the smallest operand is enough. Zero times
    such a copy is zero, unless the real row makes the result NaN anyway.
    """
    assert blocks.padding is not None
    if not blocks.padding.stays_copy:
        return [index for index, _ in operands]
    return [min(reversed(operands), key=lambda pair: pair[1].typical_bytes)[0]]


def without_idle(blocks: Blocks, term: tf.Tensor, reduction: Reduction = "sum") -> tf.Tensor:
    """Makes an idle replica's term neutral, for a term that was made from `masked` operands."""
    return term if blocks.is_padded else without_filler(blocks, term, reduction)


def without_filler(blocks: Blocks, term: tf.Tensor, reduction: Reduction = "sum") -> tf.Tensor:
    """Makes the term of a replica that holds only filler count for nothing."""
    if (is_busy := blocks.refuse_padding()) is None:
        return term
    return tf.where(is_busy(), term, neutral(term, reduction))


def neutral(like: Any, reduction: Reduction) -> tf.Tensor:
    """Returns the scalar that does not change a reduction, in the dtype of `like`."""
    dtype = like.dtype
    if reduction not in ("max", "min"):
        return (tf.ones if reduction in ("prod", "all") else tf.zeros)((), dtype)
    ends = (-float("inf"), float("inf")) if dtype.is_floating else (dtype.min, dtype.max)
    return tf.constant(ends[reduction == "min"], dtype)


def _real_rows(builder: Builder, value: Value, split: Split) -> tf.Tensor:
    """Returns booleans that broadcast to the block, and are false at its padding."""
    inner, later_axes = split.inner(value.dims[split.axis]), value.rank - split.axis - 1
    blocks = split.blocks
    assert inner is not None and blocks.padding is not None
    real = sizes.as_tensor(blocks.total) if blocks.is_private else blocks.padding.real

    def make() -> tf.Tensor:
        is_real = tf.range(blocks.held()) < real
        if (split.outer, inner) != (1, 1):
            repeats = [sizes.as_tensor(split.outer), 1, sizes.as_tensor(inner)]
            is_real = tf.tile(is_real[None, :, None], repeats)
        return tf.reshape(is_real, [-1] + [1] * later_axes)

    return builder.once((blocks, split.outer, inner, later_axes), value.graph, make)
