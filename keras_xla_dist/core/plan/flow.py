"""The operations of a graph that have to run, and the order that they need."""

import dataclasses
import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import markers, op_facts
from keras_xla_dist.core.private.tf_private import tf_private


@dataclasses.dataclass(eq=False)
class Node:
    """An operation. Constants and placeholders are not nodes: any region can have them."""

    op: tf.Operation
    definition: tf.compat.v1.NodeDef
    inputs: list[tf.Tensor]
    sources: list["Node"] = dataclasses.field(default_factory=list)  # Of the inputs.
    after: list["Node"] = dataclasses.field(default_factory=list)  # Ordering alone.
    writes: list[tf.Tensor] = dataclasses.field(default_factory=list)
    has_effect: bool = False

    @property
    def exchange(self) -> str:
        return markers.exchange_of(self.definition)


def function_names(definition: tf.compat.v1.NodeDef) -> list[str]:
    """Returns the names of the functions that an operation calls."""
    attributes = definition.attr.values()
    return [f.name for value in attributes for f in (value.func, *value.list.func) if f.name]


def functions_called(graph: Any, definition: tf.compat.v1.NodeDef) -> list[Any]:
    """Returns the functions that an operation calls, directly or not."""
    found: dict[str, Any] = {}
    pending = function_names(definition)
    while pending:
        name = pending.pop()
        if name not in found:
            owner = graph
            while tf_private.get_function.of(owner)(name) is None:
                owner = owner.outer_graph
            found[name] = tf_private.get_function.of(owner)(name)
            for inner in found[name].cached_definition.node_def:
                pending += function_names(inner)
    return list(found.values())


def exchanges_within(op: tf.Operation) -> bool:
    """Whether `op` marks an exchange, or has one in its bodies."""
    if op.type not in op_facts.CONTROL_FLOW:
        return op.type == "IdentityN" and bool(markers.exchange_of(op.node_def))
    bodies = (function.cached_definition for function in functions_called(op.graph, op.node_def))
    return any(markers.exchange_of(inner) for body in bodies for inner in body.node_def)


def body_graphs(op: tf.Operation) -> list[Any]:
    """Returns new graphs of a loop's condition and body, of the branches, or of a call."""
    attributes = op.node_def.attr
    names = [
        function.name
        for key in ("else_branch", "then_branch", "branches", "cond", "body", "f")
        if key in attributes
        for function in (attributes[key].func, *attributes[key].list.func)
        if function.name
    ]
    arguments = op.inputs[1:] if op.type in op_facts.BRANCHES else op.inputs
    shapes = [tensor.shape for tensor in (op.outputs if op.type in op_facts.LOOPS else arguments)]
    return [tf_private.body_graph(op, shapes, name) for name in names]


def resolve(tensor: tf.Tensor, aliases: Mapping[int, tf.Tensor]) -> tf.Tensor:
    """Skips what only passes a tensor on, where that keeps a region whole."""
    while True:
        op = tensor.op
        if id(tensor) in aliases:
            tensor = aliases[id(tensor)]
        elif op.type in ("CheckNumerics", "CheckNumericsV2"):
            tensor = op.inputs[0]
        elif tensor.dtype == tf.resource and op.type in {"Identity", "IdentityN", *op_facts.LOOPS}:
            tensor = op.inputs[tensor.value_index]
        else:
            return tensor


def live_nodes(
    graph: Any, outputs: Sequence[tf.Tensor], aliases: Mapping[int, tf.Tensor]
) -> list[Node]:
    """Returns what the outputs and the side effects need, each node after those it needs."""
    effects = {op for op in graph.control_outputs if op.type not in op_facts.VARIABLE_READS}
    nodes: dict[tf.Operation, Node] = {}
    pending = [*effects, *(resolve(tensor, aliases).op for tensor in outputs)]
    while pending:
        op = pending.pop()
        if op not in nodes and op.type not in ("Const", "Placeholder"):
            inputs = [resolve(tensor, aliases) for tensor in op.inputs]
            nodes[op] = Node(op, op.node_def, inputs, has_effect=op in effects)
            pending += [tensor.op for tensor in inputs]

    checks = {node for node in nodes.values() if _is_check(node)}
    for op, node in nodes.items():
        node.sources = list(dict.fromkeys(nodes[t.op] for t in node.inputs if t.op in nodes))
        # Arithmetic does not wait for a check, which would cut its region. Writes do, below.
        node.after = [
            earlier
            for earlier in _live_controls(op, nodes)
            if node.has_effect or earlier not in checks
        ]
        if any(tensor.dtype == tf.resource for tensor in node.inputs):
            node.writes = [resolve(t, aliases) for t in tf_private.resource_accesses(op)[1]]

    position = {op: index for index, op in enumerate(graph.get_operations())}
    last_check = None
    for node in sorted(nodes.values(), key=lambda node: position[node.op]):
        if last_check and (node.writes or node in checks):
            node.after.append(last_check)
        if node in checks:
            last_check = node
    return _in_dependency_order(nodes.values(), position)


def _live_controls(op: tf.Operation, nodes: Mapping[tf.Operation, Node]) -> list[Node]:
    found, pending, seen = [], list(op.control_inputs), set()
    while pending:
        earlier = pending.pop()
        if earlier in nodes:
            found.append(nodes[earlier])
        elif earlier not in seen:
            seen.add(earlier)
            pending += earlier.control_inputs
            pending += [tensor.op for tensor in earlier.inputs if earlier.type == "Identity"]
    return found


def _is_check(node: Node) -> bool:
    op = node.op
    is_guard = op.type in op_facts.BRANCHES and op.name.rsplit("/", 1)[-1].startswith("AssertGuard")
    return is_guard or op.type in ("Assert", "CheckNumerics", "CheckNumericsV2")


def _in_dependency_order(nodes: Iterable[Node], position: Mapping[tf.Operation, int]) -> list[Node]:
    """Sorts topologically, and otherwise as traced, so that all workers sort alike."""
    waiting: dict[Node, int] = {}
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        waiting[node] = len(node.sources) + len(node.after)
        for earlier in (*node.sources, *node.after):
            users.setdefault(earlier, []).append(node)
    ready = [(position[node.op], node) for node, count in waiting.items() if not count]
    heapq.heapify(ready)
    ordered = []
    while ready:
        _, node = heapq.heappop(ready)
        ordered.append(node)
        for user in users.get(node, ()):
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (position[user.op], user))
    assert len(ordered) == len(waiting), "The step's graph has a cycle."
    return ordered
