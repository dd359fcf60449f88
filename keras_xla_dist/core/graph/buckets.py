"""Packs small tensors into flat buffers, called buckets, so that they share one collective.

`fill` decides which tensors share a bucket, and `through` packs, sends and unpacks them.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.private.tf_private import tf_private

# Copying a tensor into a buffer pays only while that takes less time than one more transfer.
_TENSORS_PER_BUCKET = 4
_LARGEST_IN_SHARED_MEMORY = 2**18
_MANY_PARTS = 8


def fill(parts: Sequence[tf.Tensor], room: int, shares_memory: bool = False) -> list[list[int]]:
    """Groups `parts` into buckets of one dtype, and returns the indices of the parts in each.

    A shared bucket holds at most `room` bytes. A large part, or one of unknown size, travels alone.
    """
    largest = room // _TENSORS_PER_BUCKET
    if shares_memory:
        largest = min(largest, _LARGEST_IN_SHARED_MEMORY)
    buckets: list[list[int]] = []
    filling: dict[tf.DType, tuple[list[int], int]] = {}
    for index, part in enumerate(parts):
        if not op_facts.is_static(part) or op_facts.byte_size(part) > largest:
            buckets.append([index])
            continue
        bucket, used = filling.get(part.dtype, ([], 0))
        if not bucket or used + op_facts.byte_size(part) > room:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[part.dtype] = bucket, used + op_facts.byte_size(part)
    return buckets


def through(
    buckets: list[list[int]],
    parts: Sequence[tf.Tensor],
    move: Callable[[list[tf.Tensor]], Sequence[tf.Tensor]],
    compiled_for: str | None = None,
) -> list[tf.Tensor]:
    """Packs `parts` into buffers, passes those through `move`, and unpacks the results.

    Args:
        compiled_for: The type of the device, if XLA will unpack them.
    """
    buffers = [
        tf.concat([tf.reshape(parts[index], [-1]) for index in bucket], 0)
        if len(bucket) > 1
        else parts[bucket[0]]
        for bucket in buckets
    ]
    results: dict[int, tf.Tensor] = {}
    for bucket, buffer in zip(buckets, move(buffers), strict=True):
        shapes = [parts[index].shape for index in bucket]
        pieces = _unpacked(buffer, shapes, compiled_for) if len(bucket) > 1 else [buffer]
        results.update(zip(bucket, pieces, strict=True))
    return [results[index] for index in range(len(parts))]


def _unpacked(
    buffer: tf.Tensor, shapes: list[tf.TensorShape], compiled_for: str | None
) -> list[tf.Tensor]:
    sizes = [shape.num_elements() for shape in shapes]
    if compiled_for and len(shapes) >= _MANY_PARTS:
        # With its offset as an argument, each block's update is the same code.
        offsets = itertools.accumulate(sizes[:-1], initial=0)
        starts = [tf.constant([offset], tf.int64) for offset in offsets]  # int32 is on the host.
        if compiled_for == "CPU":  # On CPUs, XLA also compiles a region's equal kernels only once.
            starts = [tf_private.xla.optimization_barrier(start)[0] for start in starts]
        spans = zip(starts, sizes, strict=True)
        pieces = [
            tf_private.xla.dynamic_slice(buffer, start, tf.constant([size], tf.int64))
            for start, size in spans
        ]
    else:
        pieces = tf.split(buffer, sizes)
    return list(map(tf.reshape, pieces, shapes))


def in_order(rows: tf.Tensor, order: Iterable[int]) -> tf.Tensor:
    """Returns `rows` in the given order, without a copy if they are in that order already."""
    places = list(order)
    return rows if places == sorted(places) else tf.gather(rows, places)
