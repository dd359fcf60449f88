"""Keeps a step that has a fault from changing any variable, without an extra exchange.

A fault is a failed run-time check, such as an index out of range. A write that can wait until the
fault is known is held back, and then changes nothing. An earlier write is undone at the end.
"""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.config import Target
from keras_xla_dist.core.graph import faults, marks, op_facts
from keras_xla_dist.core.graph.flow import Edit, Flow, Node
from keras_xla_dist.core.graph.walks import reached
from keras_xla_dist.core.replicas import distributed_variable, held_by, is_variable
from keras_xla_dist.core.variables.sharded import ShardedVariable

_ADDITIONS = frozenset(
    """
    AssignAddVariableOp AssignSubVariableOp ResourceScatterAdd ResourceScatterSub
    ResourceScatterNdAdd ResourceScatterNdSub
    """.split()
)
_GATED = _ADDITIONS | {"AssignVariableOp", "ResourceScatterUpdate"}
_LABEL = "index check"
# A fault travels with the gradients, as float32 digits of this base, which are exact.
_BASE, _DIGITS = 2**22, 3


def share_fault(flow: Flow, target: Target) -> Flow:
    """Sends each replica's fault to all replicas, if the others have to know of it."""
    edit, replicas = Edit(flow), target.replicas
    for node in flow.marked(faults.OwnFault):
        if replicas.worker_count == 1:
            must_tell = replicas.count > 1 and any(_written(n, target) for n in flow.nodes)
        else:  # Workers must raise together, if they wait for each other at all.
            must_tell = target.config.is_like_one_device or any(
                n.exchange for n in flow.all_nodes()
            )
        if must_tell:
            with edit.in_place_of(node):
                fault, replica_id = node.inputs
                edit.replace(node.op.outputs[0], _from_any_replica(fault, replica_id, target))
    return edit.done()


def guard_writes(flow: Flow, target: Target) -> Flow:
    """Makes every write to a variable conditional on the step having no fault."""
    edit = Edit(flow)
    for verdict in flow.marked(faults.Verdict):
        before = reached([verdict], lambda node: node.earlier)
        early = before | _ahead_of(verdict, flow.nodes)
        with flow.graph.as_default():
            is_sound = tf.equal(tf.gather(verdict.op.outputs[0], 0), 0)
        to_undo: dict[int, list[Node]] = {}
        for node in (node for node in flow.nodes if _written(node, target)):
            if node not in early and _can_gate(node, target):
                _gate(edit, node, is_sound, target)
            else:
                to_undo |= {id(handle): [] for handle in _written(node, target)}
        for node in flow.nodes:
            for key in {id(tensor) for tensor in node.inputs} & to_undo.keys():
                to_undo[key].append(node)
        with flow.graph.as_default(), tf.name_scope("guard"):
            for key, users in to_undo.items():
                _undo_unless(edit, is_sound, key, held_by(target.resources[key]).dtype, users)
            # Processes that the step talks to by itself, as through Horovod, would not hear of it.
            if talking := [node for node in flow.nodes if node not in before and _talks(node)]:
                assert isinstance(verdict.mark, faults.Verdict)
                edit.add_effect(check := faults.assertion(verdict.inputs[0], verdict.mark.checks))
                for node in talking:
                    edit.delay(node, check)
    return edit.done()


def _written(node: Node, target: Target) -> list[tf.Tensor]:
    known = (handle for handle in node.writes if id(handle) in target.resources)
    return [handle for handle in known if is_variable(target.resources[id(handle)])]


def _can_gate(node: Node, target: Target) -> bool:
    if node.type in op_facts.BRANCHES:
        inner = (one for body in node.bodies for one in body.nodes if _written(one, target))
        return all(_can_gate(one, target) for one in inner)
    if node.type not in _GATED:
        return False
    handle = target.resources[id(node.inputs[0])]
    is_sharded = isinstance(distributed_variable(handle), ShardedVariable)
    return is_sharded or tf.TensorShape(held_by(handle).shape).is_fully_defined()


def _gate(edit: Edit, node: Node, is_sound: tf.Tensor, target: Target) -> None:
    """Makes a write, or those in a branch, change nothing unless `is_sound`."""
    if node.bodies:
        definition = tf.compat.v1.NodeDef.FromString(node.definition.SerializeToString())
        definition.attr["Tin"].list.type.append(tf.bool.as_datatype_enum)
        bodies = tuple(map(functools.partial(_gated_body, target), node.bodies))
        edit.change(node, inputs=[*node.inputs, is_sound], bodies=bodies, definition=definition)
        return
    handle, *place, value = node.inputs
    with edit.in_place_of(node):
        if node.type in _ADDITIONS:
            otherwise = tf.constant(0, value.dtype)
        elif place:
            otherwise = tf.raw_ops.ResourceGather(
                resource=handle, indices=place[0], dtype=value.dtype
            )
        else:
            otherwise = tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)
        gated = tf.raw_ops.SelectV2(condition=is_sound, t=value, e=otherwise)
    marks.attach(gated.op, marks.Gate())
    edit.change(node, inputs=[handle, *place, gated])


def _gated_body(target: Target, body: Flow) -> Flow:
    with body.graph.as_default():
        is_sound = tf.compat.v1.placeholder(tf.bool, ())
    edit = Edit(dataclasses.replace(body, inputs=(*body.inputs, is_sound)))
    for node in body.nodes:
        if _written(node, target):
            _gate(edit, node, is_sound, target)
    return edit.done()


def _ahead_of(fault: Node, nodes: Sequence[Node]) -> set[Node]:
    """Returns the nodes that would put an exchange off if they waited for `fault`."""
    # The most exchanges on a path to each node. `ahead` has the most on a path from it.
    behind: dict[Node, int] = {}
    ahead = dict.fromkeys(nodes, 0)
    for node in nodes:
        behind[node] = max((behind[one] for one in node.earlier), default=0) + bool(node.exchange)
    for node in reversed(nodes):
        for one in node.earlier:
            ahead[one] = max(ahead[one], ahead[node] + bool(node.exchange))
    spare = max(behind.values()) - behind[fault]
    return {node for node in nodes if ahead[node] > spare}


def _undo_unless(edit: Edit, is_sound: tf.Tensor, key: int, dtype: int, users: list[Node]) -> None:
    handle = next(tensor for tensor in users[0].inputs if id(tensor) == key)
    old = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    for node in users:
        if any(written is handle for written in node.writes):
            edit.delay(node, old.op)
    with tf.control_dependencies([node.op for node in users]):
        new = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    if op_facts.is_static(old):
        kept = tf.where(is_sound, new, old)
    else:
        kept = tf.cond(is_sound, lambda: new, lambda: old)
    edit.add_effect(tf.raw_ops.AssignVariableOp(resource=handle, value=kept))


def _talks(node: Node) -> bool:
    return any(op_facts.is_collective(inner.type) for inner in node.within())


def _from_any_replica(fault: tf.Tensor, replica_id: tf.Tensor, target: Target) -> tf.Tensor:
    count = target.replicas.count
    if target.config.shares_memory:
        return functools.reduce(faults.first, marks.exchange([fault] * count, "blocks", _LABEL))
    powers = tf.constant([_BASE**power for power in range(_DIGITS)], tf.int64)
    digits = tf.cast(tf.truncatemod(tf.truncatediv(fault[:, None], powers), _BASE), tf.float32)
    is_own = tf.equal(tf.range(count), replica_id)
    (table,) = marks.exchange([tf.where(is_own[:, None, None], digits, 0.0)], "sum", _LABEL)
    everyones = tf.reduce_sum(tf.cast(table, tf.int64) * powers, -1)
    return tf.gather(everyones, tf.argmax(tf.sign(everyones[:, 0])))
