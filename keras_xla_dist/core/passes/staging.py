"""Makes each stage all-gather the sharded weights that it uses, so that few are whole at a time.

A weight that the backward pass needs is gathered again, so its memory is free in between.
`stages.py` decides where each operation runs, and this pass copies and packs accordingly.
"""

import collections
import itertools
from typing import NamedTuple

import tensorflow as tf

from keras_xla_dist.core.config import Target
from keras_xla_dist.core.graph import marks
from keras_xla_dist.core.graph.copying import copy_op
from keras_xla_dist.core.graph.flow import Edit, Flow, Node
from keras_xla_dist.core.passes.packing import packed_rows
from keras_xla_dist.core.passes.stages import Kind, Stages, is_gather, is_scatter, sent_by


class _Load(NamedTuple):
    """Serves as a key that is equal for the exchanges that can share their buffers."""

    kind: marks.Kind
    labels: tuple[str, ...]
    sent_in: int
    used_in: int
    alone: Node | None


def stage_weights(flow: Flow, target: Target) -> Flow:
    """Gives each stage of a step with sharded weights its own packed gathers and scatters."""
    if not any(node.exchange and node.exchange.is_staged for node in flow.nodes):
        return flow
    return _packed(_in_stages(flow, Stages(flow, target)), target)


def _in_stages(flow: Flow, stages: Stages) -> Flow:
    edit = Edit(flow)
    copies: dict[tuple[tf.Operation, int], tf.Operation] = {}
    facts: dict[tf.Operation, tuple[int, tf.Operation | None]] = {}

    def in_stage(tensor: tf.Tensor, stage: int) -> tf.Tensor:
        return copies.get((tensor.op, stage), tensor.op).outputs[tensor.value_index]

    for node in flow.nodes:
        twin_of = node.op if stages.kinds.get(node) is Kind.WHOLE else None
        for index, (wanted_in, user) in enumerate(stages.of[node].items()):
            stage, op = stages.runs_in(node, wanted_in), node.op
            inputs = [in_stage(tensor, stage) for tensor in node.inputs]
            if index:
                with edit.in_place_of(user):
                    op = copies[node.op, wanted_in] = copy_op(node.op, inputs)
                for new, old in zip(op.outputs, node.op.outputs, strict=True):
                    new.set_shape(old.shape)
            # The original moves to where a copy would be, so that equal stages list their work in
            # the same order.
            else:
                edit.change(node, inputs=inputs, position=user.position)
            facts[op] = stage, twin_of
    staged = edit.linked()
    for node in staged.nodes:
        node.stage, node.twin_of = facts[node.op]
    return staged


def _packed(flow: Flow, target: Target) -> Flow:
    first_use: dict[Node, int] = {}
    for node in flow.nodes:
        first_use |= {one: min(first_use.get(one, node.stage), node.stage) for one in node.sources}
    loads: dict[_Load, list[Node]] = collections.defaultdict(list)
    for node in flow.nodes:
        if node.exchange and (is_gather(node) or is_scatter(node)):
            alone = node if first_use[node] == node.stage else None  # It may need the others.
            mark = node.exchange
            loads[_Load(mark.kind, mark.labels, node.stage, first_use[node], alone)].append(node)

    edit, graph = Edit(flow), flow.graph
    ends = [graph.num_operations()]
    for load, nodes in loads.items():
        with edit.in_place_of(nodes[0]):
            results = packed_rows(list(map(sent_by, nodes)), load.kind, [*load.labels], target)
        for node, result in zip(nodes, results, strict=True):
            edit.replace(node.op.outputs[0], result)
        ends.append(graph.num_operations())

    operations, stages = graph.get_operations(), {}
    for load, (first, last) in zip(loads, itertools.pairwise(ends), strict=True):
        stage = load.sent_in
        for op in operations[first:last]:
            stages[op], stage = stage, load.used_in if marks.mark_of(op) else stage
    packed = edit.done()
    for node in packed.nodes:
        node.stage = stages.get(node.op, node.stage)
    return packed
