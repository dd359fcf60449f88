"""Finds the operations for which XLA would compile the step again on every call.

XLA needs sizes and offsets at compile time. It makes a constant of each argument and variable that
they follow from, be that a seed or the whole batch, and compiles for each value that it meets.
"""

from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.flow import Node

_CONSTANT_INPUTS = op_facts.SIZE_INPUTS | {"Slice": (1, 2), "StridedSliceGrad": (0, 1, 2, 3)}


def recompiling_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Returns the nodes that take a size or an offset from values that change with each step."""
    written = {id(handle) for node in nodes for handle in node.writes}
    changing: set[int] = set()

    def changes(tensor: tf.Tensor) -> bool:
        if tensor.op.type != "Placeholder":
            return id(tensor) in changing
        if tensor.dtype == tf.resource:
            return id(tensor) in written
        # Integers of fixed size, such as the number of rows, take few values.
        return not (tensor.dtype.is_integer and op_facts.is_static(tensor))

    found = set()
    for node in nodes:
        op = node.op
        if any(changes(node.inputs[index]) for index in _CONSTANT_INPUTS.get(op.type, ())):
            found.add(node)
        if op.type == "IdentityN":
            pairs = zip(node.inputs, op.outputs, strict=True)
            changing.update(id(result) for source, result in pairs if changes(source))
        elif op.type not in op_facts.MEASUREMENTS and any(map(changes, node.inputs)):
            changing.update(map(id, op.outputs))
    return found
