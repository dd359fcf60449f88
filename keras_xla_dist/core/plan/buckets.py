"""Packs the tensors that are exchanged at the same time into a few flat buffers."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import markers, op_facts
from keras_xla_dist.core.plan import flow, levels, overlap
from keras_xla_dist.core.plan.flow import Node

# Copying a tensor into a buffer pays only while that takes less time than one more transfer.
_TENSORS_PER_BUCKET = 4
_LARGEST_IN_SHARED_MEMORY = 2**18
_PACKED: tuple[markers.Exchange, ...] = "sum", "scatter", "stack"


@dataclasses.dataclass(frozen=True)
class Packing:
    bucket_bytes: int
    shares_memory: bool = False
    # The number of replicas if they read each other's buffers in place, else 0. The sum is then
    # part of the region that uses it.
    readers: int = 0
    overlaps: bool = False  # Whether gradients leave in stages.

    def takes(self, tensor: tf.Tensor) -> bool:
        """Whether `tensor` is worth copying into a buffer."""
        largest = self.bucket_bytes // _TENSORS_PER_BUCKET
        if self.shares_memory:
            largest = min(largest, _LARGEST_IN_SHARED_MEMORY)
        return op_facts.is_static(tensor) and op_facts.byte_size(tensor) <= largest


def pack(graph: Any, outputs: Sequence[tf.Tensor], packing: Packing) -> dict[int, tf.Tensor]:
    """Joins the markers that can travel together. Returns what replaces the old ones' outputs."""
    aliases: dict[int, tf.Tensor] = {}
    for group in levels.group_by_exchange(flow.live_nodes(graph, outputs, {})):
        members = [node for node in group if node.exchange in _PACKED]
        gradients = [node for node in members if markers.turn_of(node.definition) is not None]
        stages = overlap.stages_of(gradients, packing.bucket_bytes) if packing.overlaps else []
        turns: dict[int | None, list[Node]] = {None: members}
        if len(stages) > 1:
            turns = {None: [n for n in members if n not in gradients], **dict(enumerate(stages))}
        for (turn, nodes), kind in itertools.product(turns.items(), _PACKED):
            if alike := [node for node in nodes if node.exchange == kind]:
                with graph.as_default(), tf.name_scope("exchange"), markers.in_turn(turn):
                    results = _joined(alike, kind, packing)
                replaced = (tensor for node in alike for tensor in node.op.outputs)
                aliases.update(zip(map(id, replaced), results, strict=True))
    return aliases


def _joined(nodes: list[Node], kind: markers.Exchange, packing: Packing) -> list[tf.Tensor]:
    label = ", ".join(dict.fromkeys(markers.label_of(node.definition) for node in nodes))
    if kind == "sum":
        parts = [tensor for node in nodes for tensor in node.op.inputs]
        owners = [node for node in nodes for _ in node.op.inputs]
        riders = {index for index, node in enumerate(owners) if markers.is_rider(node.definition)}
        move = functools.partial(_mark_sums, readers=packing.readers, label=label)
        return through_buckets(parts, packing, move, riders)
    tables = [tensor for node in nodes for tensor in markers.sent_by(node.op)]
    buckets, results = _fill_buckets(tables, packing), list(tables)
    buffers = [tf.concat([tables[index] for index in bucket], 1) for bucket in buckets]
    for bucket, got in zip(buckets, markers.mark_exchange(buffers, kind, label), strict=True):
        pieces = tf.split(got, [tables[index].shape[1] for index in bucket], 1)
        for index, piece in zip(bucket, pieces, strict=True):
            results[index] = piece
    return results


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
