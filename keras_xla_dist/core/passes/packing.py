"""Packs the tensors that are exchanged at the same time into a few flat buffers.

One collective on a large buffer is faster than many on small tensors. If exchanges overlap the
backward pass, the gradients are first divided into stages, and each stage is packed by itself.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.config import Target
from keras_xla_dist.core.graph import buckets, levels, marks, op_facts
from keras_xla_dist.core.graph.flow import Edit, Node, in_every_body

_PACKED: tuple[marks.Kind, ...] = "sum", "scatter", "stack"
# Two terms add up alike in either order. With more, replicas might round differently.
_MOST_READERS = 2
# Each cut costs a launch and a message, and only the last stage's exchange is waited for.
_MOST_STAGES = 6
_SMALLEST_STAGE = 2**21


@in_every_body
def pack_exchanges(edit: Edit, target: Target) -> None:
    """Replaces each round's all-reduces, reduce-scatters and stacks with a few packed ones."""
    if not edit.flow.marked(marks.Exchange):
        return
    for group in levels.group_by_exchange(edit.flow.nodes):
        marked = ((node, node.exchange) for node in group if node.exchange)
        members = {n: mark for n, mark in marked if mark.kind in _PACKED and not mark.is_staged}
        turns = {node: mark.turn for node, mark in members.items() if mark.turn is not None}
        stages = _stages(sorted(turns, key=turns.__getitem__), target) if target.overlaps else []
        by_turn: dict[int | None, list[Node]] = {None: list(members)}
        if len(stages) > 1:
            by_turn = {None: [n for n in members if n not in turns], **dict(enumerate(stages))}
        for (turn, nodes), kind in itertools.product(by_turn.items(), _PACKED):
            if alike := {node: members[node] for node in nodes if members[node].kind == kind}:
                labels = dict.fromkeys(label for mark in alike.values() for label in mark.labels)
                with (
                    edit.flow.graph.as_default(),
                    tf.name_scope("exchange"),
                    marks.exchanges_with(turn=turn),
                ):
                    if kind == "sum":
                        results = _sums([t for n in alike for t in n.inputs], [*labels], target)
                    else:
                        results = packed_rows(
                            [t for n in alike for t in sent(n)], kind, [*labels], target
                        )
                replaced = (tensor for node in alike for tensor in node.op.outputs)
                for old, new in zip(replaced, results, strict=True):
                    edit.replace(old, new)


def sent(node: Node) -> list[tf.Tensor]:
    """Returns an exchange's inputs of fixed size, from before their number of rows was hidden."""
    hides_rows = node.exchange is not None and node.exchange.kind in ("scatter", "stack")
    tensors = (tensor.op.inputs[0] if hides_rows else tensor for tensor in node.inputs)
    return list(filter(op_facts.is_static, tensors))


def bytes_sent(node: Node) -> int:
    return sum(map(op_facts.byte_size, sent(node)))


def _stages(gradients: Sequence[Node], target: Target) -> list[list[Node]]:
    """Divides gradients by their order and sizes alone, so that all workers divide them alike."""
    left = sum(map(bytes_sent, gradients))
    size = max(left / _MOST_STAGES, min(target.config.options.bucket_bytes, _SMALLEST_STAGE))
    stages: list[list[Node]] = [[]]
    filled = 0
    for node in gradients:
        if filled and filled + bytes_sent(node) / 2 >= size and left >= size / 2:
            stages.append([])
            filled = 0
        stages[-1].append(node)
        filled, left = filled + bytes_sent(node), left - bytes_sent(node)
    return stages


def _sums(parts: list[tf.Tensor], labels: list[str], target: Target) -> list[tf.Tensor]:
    count, config = target.replicas.count, target.config
    filled = buckets.fill(parts, config.options.bucket_bytes, config.shares_memory)

    def add_up(buffers: list[tf.Tensor]) -> list[tf.Tensor]:
        # Each replica then adds the terms in the region that uses the sum. XLA could not run that
        # region if the data decided the sum's size.
        if config.shares_memory and count <= _MOST_READERS and marks.TABLE_ROWS not in labels:
            blocks = marks.exchange(buffers * count, "blocks", *labels)
            copies = (blocks[index :: len(buffers)] for index in range(len(buffers)))
            return [sum(others, first) for first, *others in copies]
        flattened = tuple(parts[i] for bucket in filled if len(bucket) > 1 for i in bucket)
        with marks.exchanges_with(parts=flattened):
            return marks.exchange(buffers, "sum", *labels)

    compiled_for = target.replicas.device_type if config.for_xla else None
    return buckets.through(filled, parts, add_up, compiled_for)


def packed_rows(
    tables: list[tf.Tensor], kind: marks.Kind, labels: list[str], target: Target
) -> list[tf.Tensor]:
    """Scatters or stacks matrices in packed buffers, and returns the result for each matrix."""
    filled = buckets.fill(tables, target.config.options.bucket_bytes, target.config.shares_memory)
    buffers = [tf.concat([tables[index] for index in bucket], 1) for bucket in filled]
    ring = target.ring or ()  # XLA puts the rows in ring order while it packs them.
    if kind == "scatter":
        buffers = [buckets.in_order(buffer, ring) for buffer in buffers]
    with marks.exchanges_with(in_ring_order=bool(ring)):
        received = marks.exchange(buffers, kind, *labels)
    results: dict[int, tf.Tensor] = {}
    for bucket, got in zip(filled, received, strict=True):
        got.set_shape([target.replicas.count if kind == "stack" else 1, None])
        got = buckets.in_order(got, np.argsort(ring)) if kind == "stack" else got
        widths = [tables[index].shape[1] for index in bucket]
        pieces = tf.split(got, widths, 1) if len(bucket) > 1 else [got]
        results.update(zip(bucket, pieces, strict=True))
    return [results[index] for index in range(len(tables))]
