"""Hands a counter's new value, such as a seed's, straight to the operations that read it next.

The counter's writes can then wait for the end of the step, so the forward and backward passes
change no variable. A step that has a fault leaves those writes out.
"""

import tensorflow as tf

from keras_xla_dist.core.config import Target
from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.flow import Edit, Flow

_MOST_ENTRIES = 4


def forward_counters(flow: Flow, target: Target) -> Flow:
    """Replaces each read of a small integer variable with the value last assigned to it."""
    edit = Edit(flow)
    latest: dict[int, tf.Tensor] = {}  # By the id of a handle.
    for node in flow.nodes:
        if node.type == "ReadVariableOp" and id(node.inputs[0]) in latest:
            edit.replace(node.op.outputs[0], latest[id(node.inputs[0])])
        elif any(inner.type in op_facts.PYTHON_CALLS for inner in node.within()):
            latest.clear()  # Python can write to any variable.
        for handle in node.writes:
            latest.pop(id(handle), None)
        if node.type == "AssignVariableOp" and _is_counter(node.inputs[1]):
            outer = target.resources.get(id(node.inputs[0]))
            if outer is not None and not target.replicas.share(outer):
                latest[id(node.inputs[0])] = node.inputs[1]
    return edit.done()


def _is_counter(value: tf.Tensor) -> bool:
    is_small = op_facts.is_static(value) and value.shape.num_elements() <= _MOST_ENTRIES
    return is_small and value.dtype.is_integer
