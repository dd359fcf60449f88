"""Finds the bodies of branches, loops and calls.

A body is a function graph that an operation such as `If`, `While` or `PartitionedCall` runs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import marks, op_facts
from keras_xla_dist.core.private.tf_private import BODY_CACHES, tf_private

_ONLY_ASSERTS = frozenset({"Assert", "Const", "Identity", "NoOp", "Placeholder"})


def of(op: tf.Operation) -> list[Any]:
    """Returns the bodies of `op`, or an empty list if it has none.

    A conditional gives its branches, the true one first. A loop gives its condition and its step,
    and a call gives its function. Where the graphs that were traced still exist, they are returned,
    with their marks and source lines.
    """
    if op.type in op_facts.BRANCHES:
        return list(tf_private.branch_graphs(op))
    if op.type in op_facts.LOOPS:
        return [tf_private.loop_graph(op, *names) for names in BODY_CACHES.items()]
    return [called(op, op.get_attr("f").name)] if op.type in op_facts.CALLS else []


def called(op: tf.Operation, function: str) -> Any:
    """Returns the graph of the named function, for the shapes of the inputs of `op`."""
    return tf_private.body_graph(op, [tensor.shape for tensor in op.inputs], function)


def references(definition: tf.compat.v1.NodeDef) -> list[Any]:
    """Returns the attributes that name an operation's bodies, in their order."""
    attributes = definition.attr
    if "branches" in attributes:
        return list(attributes["branches"].list.func)
    names = "then_branch", "else_branch", "cond", "body", "f"
    return [attributes[name].func for name in names if name in attributes]


def functions_called(graph: Any, definition: tf.compat.v1.NodeDef) -> Iterator[Any]:
    """Yields the functions that an operation's attributes name, as a dataset stage's do too."""
    for value in definition.attr.values():
        kind = value.WhichOneof("value")
        for named in [value.func] if kind == "func" else value.list.func if kind == "list" else ():
            owner = graph
            while (function := tf_private.get_function.of(owner)(named.name)) is None:
                owner = owner.outer_graph
            yield function


def has_exchange(op: tf.Operation) -> bool:
    """Returns whether `op` is an exchange between replicas, or has one in its bodies."""
    inner = (one for body in of(op) for one in body.get_operations())
    return isinstance(marks.mark_of(op), marks.Exchange) or any(map(has_exchange, inner))


def is_assertion(op: tf.Operation) -> bool:
    """Returns whether `op` is an `Assert`, or a conditional that only guards one.

    `tf.debugging` puts an `Assert` into a branch, so that its data is copied only on failure.
    """
    if op.type != "If" or [output.dtype for output in op.outputs] != [tf.bool]:
        return op.type == "Assert"
    holds, fails = ({inner.type for inner in body.get_operations()} for body in of(op))
    return holds | fails <= _ONLY_ASSERTS and "Assert" in fails - holds


@contextlib.contextmanager
def xla_context() -> Iterator[None]:
    """Makes the gradients of branches and loops avoid operations that XLA lacks."""

    def stand_ins(original: Any, branch: Any, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        # A branch returns stand-ins for the other branch's intermediates. TensorFlow declares their
        # unknown sizes to be 0, which holds for neither branch's result.
        pairs = zip(original(branch, tensors), tensors, strict=True)
        with branch.as_default():
            return [
                a if a.shape == b.shape else tf.compat.v1.placeholder_with_default(a, b.shape)
                for a, b in pairs
            ]

    context = tf_private.XLAControlFlowContext()
    context.Enter()
    try:
        with tf_private.branch_stand_ins.hooked(stand_ins):
            yield
    finally:
        context.Exit()
