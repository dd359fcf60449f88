"""Decides which variables are worth sharding among the replicas, and along which axis.

Each replica holds one block of a sharded variable. The first axis that gives nearly equal blocks is
taken, or else the axis that gives the most equal ones.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

FEWEST_ELEMENTS = 4096
_MOST_IMBALANCE = 1.1  # An axis is good enough if its longest block is within this of the mean.
_QUANTISED = tf.int8, tf.uint8


def block_width(size: int, replicas: int) -> int:
    """Returns the length of every block but the last, which has the rest."""
    return -(-size // replicas)


def axis_or_reason(
    shape: Sequence[int], dtype: tf.DType, replicas: int, with_weights: bool
) -> int | str:
    """Returns the axis to shard along, or why each replica keeps such a variable whole.

    It follows from the shape, so that a weight and its optimizer state are divided alike.
    """
    # Vectors are too small a part of a model for their exchanges, and some are each replica's own.
    if math.prod(shape) < FEWEST_ELEMENTS or (with_weights and len(shape) < 2):
        return "they are small"
    if not dtype.is_floating and not (with_weights and dtype in _QUANTISED):
        return "they hold no floats"
    spans = {a: block_width(size, replicas) * replicas / size for a, size in enumerate(shape)}
    usable = [a for a in spans if block_width(shape[a], replicas) * (replicas - 1) < shape[a]]
    best = min(usable, key=lambda axis: max(spans[axis], _MOST_IMBALANCE), default=None)
    return "no axis is long enough for all replicas" if best is None else best
