"""Finds the loops that XLA would compile, and get wrong.

XLA pads a tensor of changing size, and keeps its true size beside it. A list has one such size for
all of its elements, so a gradient reads each iteration's tensors with another iteration's size.
A tensor that the loop carries loses its size too.
"""

from collections.abc import Iterable

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.flow import Flow, Node

# A change of size is reported where it starts, so its measurements are ignored. So is a gradient's
# loop, which pops what the forward loop has pushed, and follows it out of XLA.
_STEADY = op_facts.MEASUREMENTS | {"TensorListPopBack"}


def resizing_node(node: Node, changing: Iterable[int] = ()) -> Node | None:
    """Returns an operation within `node` that makes sizes differ between a loop's iterations.

    `changing` holds the ids of tensors whose values change with a loop around `node`.
    """
    changing = set(changing)
    is_branch, is_loop = node.type in op_facts.BRANCHES, node.type in op_facts.LOOPS
    if is_branch and id(node.inputs[0]) in changing and not _has_static_outputs(node):
        return node
    for body in node.bodies[1:] if is_loop else node.bodies:  # A condition leaves nothing behind.
        pairs = zip(body.inputs, node.arguments, strict=True)
        inside = {id(inner) for inner, outer in pairs if id(outer) in changing}
        if is_loop:
            carried = zip(body.inputs, body.outputs, strict=True)
            inside |= {
                id(start) for start, end in carried if op_facts.behind_identities(end) is not start
            }
        if found := _first_resizing(body, inside):
            return found
    return None


def _has_static_outputs(node: Node) -> bool:
    return all(map(op_facts.is_static, node.op.outputs))


def _first_resizing(body: Flow, changing: set[int]) -> Node | None:
    is_in_loop = bool(changing)
    for node in body.nodes:
        changes = any(id(tensor) in changing for tensor in node.inputs)
        changes |= is_in_loop and op_facts.is_stateful(node.type)
        if node.bodies:
            if found := resizing_node(node, changing):
                return found
        elif changes and not _has_static_outputs(node) and _resizes(node, changing):
            return node
        if changes and node.type not in _STEADY:
            changing.update(map(id, node.op.outputs))
    return None


def _resizes(node: Node, changing: set[int]) -> bool:
    def changes(tensors: Iterable[tf.Tensor]) -> bool:
        return any(id(tensor) in changing for tensor in tensors)

    if node.type == "StridedSlice":  # An index may change, but not the limits of a range.
        indices = node.op.get_attr("shrink_axis_mask")
        limits = (enumerate(_entries(tensor)) for tensor in node.inputs[1:])
        return changes(t for entries in limits for axis, t in entries if not indices >> axis & 1)
    if node.type == "Slice" and not changes([node.inputs[2]]):  # A size of -1 takes the rest.
        sizes = tf.get_static_value(node.inputs[2], partial=True)
        pairs = zip(_entries(node.inputs[1]), () if sizes is None else sizes, strict=False)
        return changes(start for start, size in pairs if size == -1)
    sizes = (node.inputs[index] for index in op_facts.SIZE_INPUTS.get(node.type, ()))
    return op_facts.selects_by_value(node.op) or changes(sizes)


def _entries(vector: tf.Tensor) -> list[tf.Tensor]:
    """Returns, for each entry of `vector`, a tensor that changes if it does."""
    if vector.op.type == "Pack":
        return list(vector.op.inputs)
    return [vector] * (vector.shape.num_elements() or 1)
