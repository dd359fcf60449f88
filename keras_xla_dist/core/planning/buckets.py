"""Packs the tensors that are summed at the same time into a few flat buffers."""

import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core import markers, op_facts
from keras_xla_dist.core.planning import flow, levels

# Copying a tensor into a buffer pays only while that takes less time than one more transfer.
_TENSORS_PER_BUCKET = 4
_LARGEST_IN_SHARED_MEMORY = 2**18


@dataclasses.dataclass(frozen=True)
class Packing:
    bucket_bytes: int
    shares_memory: bool = False
    # The number of replicas if they read each other's buffers in place, else 0. The sum is then
    # part of the region that uses it.
    readers: int = 0

    def takes(self, tensor: tf.Tensor) -> bool:
        """Whether `tensor` is worth copying into a buffer."""
        largest = self.bucket_bytes // _TENSORS_PER_BUCKET
        if self.shares_memory:
            largest = min(largest, _LARGEST_IN_SHARED_MEMORY)
        return op_facts.is_static(tensor) and op_facts.byte_size(tensor) <= largest


def pack_sums(graph: Any, outputs: Sequence[tf.Tensor], packing: Packing) -> dict[int, tf.Tensor]:
    """Adds one marker for each round of sums. Returns what replaces the old markers' outputs."""
    aliases: dict[int, tf.Tensor] = {}
    for group in levels.group_by_exchange(flow.live_nodes(graph, outputs, {})):
        sums = [node for node in group if node.exchange == "sum"]
        if not sums:
            continue
        parts = [tensor for node in sums for tensor in node.op.inputs]
        owners = [node for node in sums for _ in node.op.inputs]
        riders = {index for index, node in enumerate(owners) if markers.is_rider(node.definition)}
        labels = dict.fromkeys(markers.label_of(node.definition) for node in sums)
        with graph.as_default(), tf.name_scope("exchange"):
            move = functools.partial(_mark_sums, readers=packing.readers, label=", ".join(labels))
            totals = through_buckets(parts, packing, move, riders)
        replaced = (tensor for node in sums for tensor in node.op.outputs)
        aliases.update(zip(map(id, replaced), totals, strict=True))
    return aliases


def _mark_sums(buffers: list[tf.Tensor], readers: int, label: str) -> list[tf.Tensor]:
    if not readers:
        return markers.mark_exchange(buffers, "sum", label)
    blocks = markers.mark_exchange(buffers * readers, "blocks", label)
    copies = (blocks[index :: len(buffers)] for index in range(len(buffers)))
    return [sum(others, first) for first, *others in copies]


def through_buckets(
    parts: list[tf.Tensor],
    packing: Packing,
    move: Callable[[list[tf.Tensor]], list[tf.Tensor]],
    riders: Container[int] = (),
) -> list[tf.Tensor]:
    """Packs `parts` into buffers, passes those through `move`, and unpacks the results.

    The parts at the indices in `riders` can be read without unpacking the others.
    """
    buckets = _fill_buckets(parts, packing)
    buffers = [
        tf.concat([tf.reshape(parts[index], [-1]) for index in bucket], 0)
        if len(bucket) > 1
        else parts[bucket[0]]
        for bucket in buckets
    ]
    totals = list(parts)
    for bucket, total in zip(buckets, move(buffers), strict=True):
        if len(bucket) == 1:
            totals[bucket[0]] = total
            continue
        sizes = [parts[index].shape.num_elements() for index in bucket]
        for place, (index, piece) in enumerate(zip(bucket, tf.split(total, sizes), strict=True)):
            if index in riders:
                piece = tf.slice(total, [sum(sizes[:place])], [sizes[place]])
            totals[index] = tf.reshape(piece, parts[index].shape)
    return totals


def _fill_buckets(parts: list[tf.Tensor], packing: Packing) -> list[list[int]]:
    buckets: list[list[int]] = []
    filling: dict[tf.DType, tuple[list[int], int]] = {}
    for index, part in enumerate(parts):
        if not packing.takes(part):
            buckets.append([index])
            continue
        bucket, used = filling.get(part.dtype, ([], 0))
        if not bucket or used + op_facts.byte_size(part) > packing.bucket_bytes:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[part.dtype] = bucket, used + op_facts.byte_size(part)
    return buckets
