"""Finds the loops that XLA would compile, and get wrong.

XLA pads a tensor of changing size, and keeps its true size beside it. A list has one such size for
all of its elements, so a gradient reads each iteration's tensors with another iteration's size.
A tensor that the loop carries loses its size too.
"""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.plan import flow

# A change of size is found where it starts, so not in its measurements. Nor in a gradient's loop,
# which pops what the forward loop has pushed, and follows it out of XLA.
_STEADY = op_facts.MEASUREMENTS | {"TensorListPopBack"}


def resizing_op(op: tf.Operation, changing: Iterable[int] = ()) -> tf.Operation | None:
    """Returns an operation within `op` that makes sizes differ between a loop's iterations.

    `changing` holds the ids of tensors whose values change with a loop around `op`.
    """
    changing = set(changing)
    if not changing and not _has_loop(op):
        return None
    is_branch, is_loop = op.type in op_facts.BRANCHES, op.type in op_facts.LOOPS
    if is_branch and id(op.inputs[0]) in changing and not _has_static_outputs(op):
        return op
    arguments = op.inputs[1:] if is_branch else op.inputs
    bodies = flow.body_graphs(op)
    for body in bodies[1:] if is_loop else bodies:  # A loop keeps nothing of its condition.
        pairs = zip(body.inputs, arguments, strict=True)
        inside = {id(inner) for inner, outer in pairs if id(outer) in changing}
        if is_loop:
            carried = zip(body.inputs, body.outputs, strict=True)
            inside |= {
                id(start) for start, end in carried if op_facts.behind_identities(end) is not start
            }
        if found := _first_resizing(body, inside):
            return found
    return None


def _has_loop(op: tf.Operation) -> bool:
    return op.type in op_facts.LOOPS or any(
        inner.op in op_facts.LOOPS
        for function in flow.functions_called(op.graph, op.node_def)
        for inner in function.cached_definition.node_def
    )


def _has_static_outputs(op: tf.Operation) -> bool:
    return all(map(op_facts.is_static, op.outputs))


def _first_resizing(graph: Any, changing: set[int]) -> tf.Operation | None:
    is_in_loop = bool(changing)
    for op in graph.get_operations():
        changes = any(id(tensor) in changing for tensor in op.inputs)
        changes |= is_in_loop and op.op_def.is_stateful
        if op.type in op_facts.CONTROL_FLOW:
            if found := resizing_op(op, changing):
                return found
        elif changes and not _has_static_outputs(op) and _resizes(op, changing):
            return op
        if changes and op.type not in _STEADY:
            changing.update(map(id, op.outputs))
    return None


def _resizes(op: tf.Operation, changing: set[int]) -> bool:
    def changes(tensors: Iterable[tf.Tensor]) -> bool:
        return any(id(tensor) in changing for tensor in tensors)

    if op.type == "StridedSlice":  # An index may change, but not the limits of a range.
        indices = op.get_attr("shrink_axis_mask")
        limits = (enumerate(_entries(tensor)) for tensor in op.inputs[1:])
        return changes(t for entries in limits for axis, t in entries if not indices >> axis & 1)
    if op.type == "Slice" and not changes([op.inputs[2]]):  # A size of -1 takes the rest.
        sizes = tf.get_static_value(op.inputs[2], partial=True)
        pairs = zip(_entries(op.inputs[1]), () if sizes is None else sizes, strict=False)
        return changes(start for start, size in pairs if size == -1)
    sizes = (op.inputs[index] for index in op_facts.SIZE_INPUTS.get(op.type, ()))
    return op_facts.selects_by_value(op) or changes(sizes)


def _entries(vector: tf.Tensor) -> list[tf.Tensor]:
    """Returns, for each entry of `vector`, a tensor that changes if it does."""
    if vector.op.type == "Pack":
        return list(vector.op.inputs)
    return [vector] * (vector.shape.num_elements() or 1)
