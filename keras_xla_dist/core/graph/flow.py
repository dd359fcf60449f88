"""Defines `Flow`, the typed graph that passes change and that the planner cuts into regions.

A flow refers to TensorFlow's operations and tensors, but it alone says what runs, on which inputs
and in which order. So read a node's `inputs`, and never its operation's.
"""

import contextlib
import dataclasses
import functools
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import Target
from keras_xla_dist.core.graph import bodies, marks, op_facts
from keras_xla_dist.core.private.tf_private import tf_private

_NUMERIC_CHECKS = "CheckNumerics", "CheckNumericsV2"
_OPAQUE = tf.resource, tf.variant, tf.string
_TRUSTING = "CudnnRNN"  # These read memory by lengths that only an assertion has checked.


@dataclasses.dataclass(eq=False)
class Node:
    """A node is one operation of a flow, with its current inputs and its place in the order.

    Constants and placeholders are not nodes, since any region can have them.
    """

    op: tf.Operation
    type: str
    definition: tf.compat.v1.NodeDef
    position: int  # As traced, so that all workers sort alike.
    inputs: Sequence[tf.Tensor]
    writes: Sequence[tf.Tensor]  # The resources among the inputs that it changes.
    controls: Sequence[tf.Operation]  # Its control dependencies.
    bodies: tuple["Flow", ...]
    mark: marks.Mark | None
    is_check: bool
    has_effect: bool = False
    sources: Sequence["Node"] = ()  # The nodes that make its inputs.
    # The nodes that must run first, although it reads nothing of them.
    after: Sequence["Node"] = ()
    stage: int = 0  # With sharded weights, a step runs as a sequence of stages.
    # For a node that gathers a sharded weight in one stage: the operation that it is a copy of.
    twin_of: tf.Operation | None = None

    @property
    def exchange(self) -> marks.Exchange | None:
        return self.mark if isinstance(self.mark, marks.Exchange) else None

    @property
    def is_pure(self) -> bool:
        """Whether the node has no side effect, so that it may be moved or run more than once."""
        return not (
            self.bodies
            or self.has_effect
            or self.is_check
            or self.type in op_facts.PYTHON_CALLS
            or op_facts.is_stateful(self.type)
            or not isinstance(self.mark, marks.Respelled | None)
            or any(tensor.dtype in _OPAQUE for tensor in (*self.inputs, *self.op.outputs))
        )

    @property
    def earlier(self) -> list["Node"]:
        return [*self.sources, *self.after]

    @property
    def list_sources(self) -> list["Node"]:
        """The nodes whose tensor lists this node reads. Such a list cannot leave its region."""
        makers = {tensor.op for tensor in self.inputs if tensor.dtype == tf.variant}
        return [source for source in self.sources if source.op in makers]

    @property
    def arguments(self) -> Sequence[tf.Tensor]:
        """The inputs that the node passes to its bodies."""
        return self.inputs[1:] if self.type in op_facts.BRANCHES else self.inputs

    def within(self) -> Iterator["Node"]:
        """Yields this node, and those of its bodies at any depth."""
        yield self
        for body in self.bodies:
            yield from body.all_nodes()


@dataclasses.dataclass(frozen=True, eq=False)
class Flow:
    """A flow holds the nodes that a graph's outputs and side effects need, in dependency order."""

    graph: Any
    inputs: tuple[tf.Tensor, ...]
    outputs: tuple[tf.Tensor, ...]
    nodes: tuple[Node, ...] = ()
    # The replacements that passes have made, keyed by a tensor's id or by an operation.
    replaced: Mapping[Any, Any] = dataclasses.field(default_factory=dict)

    def all_nodes(self) -> Iterator[Node]:
        return (inner for node in self.nodes for inner in node.within())

    def marked(self, kind: type[marks.Mark]) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.mark, kind)]

    def resources(self, outer: Mapping[int, tf.Tensor]) -> dict[int, tf.Tensor]:
        """Returns `outer`, a map from placeholder ids to eager handles, extended to all bodies."""
        found = dict(outer)
        for node in self.nodes:
            for body in node.bodies:
                pairs = zip(body.inputs, node.arguments, strict=True)
                found |= body.resources({id(a): outer[id(b)] for a, b in pairs if id(b) in outer})
        return found


Pass = Callable[[Flow, Target], Flow]


def read(graph: Any, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]) -> Flow:
    """Builds the flow of a TensorFlow graph."""
    edit = Edit(Flow(graph, tuple(inputs), tuple(outputs)))
    for op in (*graph.control_outputs, *(o for o in graph.get_operations() if o.type == "Assert")):
        if op.type not in op_facts.VARIABLE_READS:
            edit.add_effect(op)
    return edit.linked()


def in_every_body(run: Callable[["Edit", Target], None]) -> Pass:
    """Makes a pass that edits the step's own graph and each body, one at a time."""

    @functools.wraps(run)
    def whole_pass(flow: Flow, target: Target) -> Flow:
        edit = Edit(flow)
        for node in flow.nodes:
            new = tuple(whole_pass(body, target.inside_a_body) for body in node.bodies)
            if new != node.bodies:
                edit.change(node, bodies=new)
        run(edit, target)
        return edit.done()

    return whole_pass


class Edit:
    """An edit collects changes to a flow, and `done` returns them as a new flow.

    The given flow stays as it is, but new operations are added to its TensorFlow graph.
    """

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self._nodes = {node.op: node for node in flow.nodes}
        self._effects = {node.op for node in flow.nodes if node.has_effect}
        self._replaced = dict(flow.replaced)
        self._spans: list[tuple[int, int, Node]] = []
        self._has_changes = False

    def replace(self, old: tf.Tensor, new: tf.Tensor) -> None:
        new.set_shape(old.shape)
        self._replaced[id(old)], self._has_changes = new, True

    def replace_effect(self, old: Node, new: tf.Operation) -> None:
        self._effects.discard(old.op)
        self._replaced[old.op] = new
        self.add_effect(new)

    def add_effect(self, op: tf.Operation) -> None:
        self._effects.add(op)
        self._has_changes = True

    def change(self, node: Node, **fields: Any) -> None:
        self._nodes[node.op] = dataclasses.replace(self._nodes[node.op], **fields)
        self._has_changes = True

    def delay(self, node: Node, until: tf.Operation) -> None:
        """Makes `node` run after the operation `until`."""
        self.change(node, controls=[*self._nodes[node.op].controls, until])

    @contextlib.contextmanager
    def in_place_of(self, node: Node) -> Iterator[None]:
        """Gives the operations that are made in this context the place of `node`.

        They see variables in the state that `node` does, and reports attribute them to its source.
        """
        graph = self.flow.graph
        first = graph.num_operations()
        with graph.as_default(), graph.name_scope(node.op.name):
            yield
        self._spans.append((first, graph.num_operations(), node))

    def done(self) -> Flow:
        return self.linked() if self._has_changes else self.flow

    def linked(self) -> Flow:
        """Returns the edited flow, with dead nodes dropped and the others linked and sorted."""
        operations = self.flow.graph.get_operations()
        positions = {op: index for index, op in enumerate(operations)}
        models = {op: node for first, last, node in self._spans for op in operations[first:last]}
        outputs = tuple(self._current(_passed_on(tensor)) for tensor in self.flow.outputs)
        nodes: dict[tf.Operation, Node] = {}
        pending = [*self._effects, *(tensor.op for tensor in outputs)]
        while pending:
            op = pending.pop()
            if op not in nodes and op.type not in ("Const", "Placeholder"):
                old = self._nodes.get(op) or _read_node(op, positions[op], models.get(op))
                nodes[op] = node = Node(**vars(old))
                node.inputs = list(map(self._current, old.inputs))
                node.has_effect = op in self._effects
                pending += [tensor.op for tensor in node.inputs]

        last_check = None
        for node in sorted(nodes.values(), key=lambda node: node.position):
            node.sources = list(dict.fromkeys(nodes[t.op] for t in node.inputs if t.op in nodes))
            node.controls = self._live_controls(node, nodes)
            # Arithmetic does not wait for a check, which would cut its region. Writes do.
            after = [nodes[op] for op in node.controls if node.has_effect or not nodes[op].is_check]
            must_wait = node.writes or node.is_check or node.type.startswith(_TRUSTING)
            after += [last_check] if last_check and must_wait else []
            node.after, last_check = after, node if node.is_check else last_check
        ordered = _in_dependency_order(nodes.values(), positions)
        return Flow(self.flow.graph, self.flow.inputs, outputs, ordered, self._replaced)

    def _current(self, tensor: tf.Tensor) -> tf.Tensor:
        while id(tensor) in self._replaced:
            tensor = self._replaced[id(tensor)]
        return tensor

    def _live_controls(self, node: Node, live: Mapping[tf.Operation, Node]) -> list[tf.Operation]:
        """Returns the control dependencies of `node`, with each dead one replaced by its own."""
        found, pending, seen = [], list(node.controls), set()
        while pending:
            if (op := pending.pop()) in seen:
                continue
            seen.add(op)
            if op in live:
                found.append(op)
            elif op in self._replaced:
                pending.append(self._replaced[op])
            else:
                pending += self._nodes[op].controls if op in self._nodes else op.control_inputs
                pending += [tensor.op for tensor in op.inputs] if op.type == "Identity" else []
        return found


def _read_node(op: tf.Operation, position: int, model: Node | None) -> Node:
    inputs, controls, kind = (
        [_passed_on(tensor) for tensor in op.inputs],
        op.control_inputs,
        op.type,
    )
    writes = []
    if any(tensor.dtype == tf.resource for tensor in inputs):
        writes = list(map(_passed_on, tf_private.resource_accesses(op)[1]))
        controls = [*controls, *(model.controls if model else ())]
    if model:
        marks.set_origin(op, model.op)
    return Node(
        op,
        kind,
        op.node_def,
        model.position if model else position,
        inputs,
        writes,
        controls,
        tuple(read(body, body.inputs, body.outputs) for body in bodies.of(op)),
        marks.mark_of(op),
        kind in _NUMERIC_CHECKS or bodies.is_assertion(op),
    )


def _passed_on(tensor: tf.Tensor) -> tf.Tensor:
    """Skips numeric checks, and operations that only forward a handle, to keep a region whole."""
    op = tensor.op
    if op.type in _NUMERIC_CHECKS:
        return _passed_on(op.inputs[0])
    if tensor.dtype == tf.resource and op.type in {"Identity", "IdentityN", *op_facts.LOOPS}:
        return _passed_on(op.inputs[tensor.value_index])
    return tensor


def _in_dependency_order(
    nodes: Iterable[Node], made: Mapping[tf.Operation, int]
) -> tuple[Node, ...]:
    waiting: dict[Node, int] = {}
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        waiting[node] = len(earlier := node.earlier)
        for one in earlier:
            users.setdefault(one, []).append(node)
    ready = [(node.position, made[node.op], node) for node, count in waiting.items() if not count]
    heapq.heapify(ready)
    ordered = []
    while ready:
        ordered.append(node := heapq.heappop(ready)[-1])
        for user in users.get(node, ()):
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (user.position, made[user.op], user))
    assert len(ordered) == len(waiting), "The step's graph has a cycle."
    return tuple(ordered)
