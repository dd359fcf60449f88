"""Keeps a step that has a fault from changing any variable, at the cost of no further exchange.

A write that can wait until the fault is known is held back. An earlier one is undone at the end.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import faults, op_facts
from keras_xla_dist.core.plan import flow, placement, xla_support
from keras_xla_dist.core.plan.flow import Node
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import held_by


def guard_writes(
    graph: Any,
    outputs: Sequence[tf.Tensor],
    fault: tf.Tensor,
    writes: Sequence[tuple[tf.Tensor, tf.Tensor | None]],
    lookups: Sequence[faults.Lookup],
    resources: Mapping[int, tf.Tensor],
) -> None:
    """Changes `graph`. `writes` has the handle of each, and any gate that it depends on."""
    nodes = flow.live_nodes(graph, [*outputs, fault], {})
    by_op = {node.op: node for node in nodes}
    before = _ancestors(by_op[fault.op])
    early = before | _ahead_of(by_op[fault.op], nodes)
    to_undo: dict[int, tf.Tensor] = {}
    with graph.as_default(), tf.name_scope("guard"):
        is_sound = tf.equal(tf.gather(fault, 0), 0)
        for handle, gate in writes:
            if gate is None or by_op.get(gate.op) in early:
                to_undo[id(handle)] = handle
            else:
                for user in gate.consumers():
                    place = next(i for i, tensor in enumerate(user.inputs) if tensor is gate)
                    tf_private.update_input.of(user)(place, is_sound)
        users: dict[int, list[Node]] = {key: [] for key in to_undo}
        for node in nodes:
            for key in {id(tensor) for tensor in node.inputs} & users.keys():
                users[key].append(node)
        for key, handle in to_undo.items():
            _undo_unless(is_sound, graph, handle, held_by(resources[key]).dtype, users[key])
        # Processes that the step talks to by itself, as through Horovod, would not hear of it.
        if talking := [node for node in nodes if node not in before and _talks(node)]:
            check = faults.assertion(fault, lookups)
            graph.control_outputs.append(check)
            for node in talking:
                tf_private.add_control_input.of(node.op)(check)


def _ancestors(last: Node) -> set[Node]:
    found, pending = {last}, [last]
    while pending:
        node = pending.pop()
        new = {*node.sources, *node.after} - found
        found |= new
        pending += new
    return found


def _ahead_of(fault: Node, nodes: Sequence[Node]) -> set[Node]:
    """Returns the nodes that would put an exchange off if they waited for `fault`."""
    behind: dict[Node, int] = {}  # The most exchanges on a way to each node, and on from it.
    ahead = dict.fromkeys(nodes, 0)
    for node in nodes:
        earlier = (behind[one] for one in (*node.sources, *node.after))
        behind[node] = max(earlier, default=0) + bool(node.exchange)
    for node in reversed(nodes):
        for one in (*node.sources, *node.after):
            ahead[one] = max(ahead[one], ahead[node] + bool(node.exchange))
    spare = max(behind.values()) - behind[fault]
    return {node for node in nodes if ahead[node] > spare}


def _undo_unless(
    is_sound: tf.Tensor, graph: Any, handle: tf.Tensor, dtype: int, users: list[Node]
) -> None:
    writers = [node for node in users if any(written is handle for written in node.writes)]
    if not writers:
        return
    old = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    for node in writers:
        tf_private.add_control_input.of(node.op)(old.op)
    with tf.control_dependencies([node.op for node in users]):
        new = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    if op_facts.is_static(old):
        kept = tf.where(is_sound, new, old)
    else:
        kept = tf.cond(is_sound, lambda: new, lambda: old)
    graph.control_outputs.append(tf.raw_ops.AssignVariableOp(resource=handle, value=kept))


def _talks(node: Node) -> bool:
    return any(map(xla_support.is_collective, placement.definitions_within(node)))
