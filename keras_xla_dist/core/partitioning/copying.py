"""Repeats a recorded operation in the graph under construction."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core import markers
from keras_xla_dist.core.planning.flow import functions_called

# They describe the recorded graph, and would be untrue of the copy.
_DROPPED = frozenset({"_class", "_output_shapes", "_gradient_op_type", "_XlaScope"})


def copy_op(
    op: tf.Operation, inputs: Sequence[tf.Tensor], changes: Mapping[str, Any] | None = None
) -> tf.Operation:
    """Repeats `op` on other inputs, under its own name and with its own source line."""
    graph, definition = tf.compat.v1.get_default_graph(), op.node_def
    attrs = {name: value for name, value in definition.attr.items() if name not in _DROPPED}
    for function in functions_called(op.graph, definition):
        graph._add_function_recursive(function)
    copy = graph._create_op_internal(
        op.type,
        list(inputs),
        [output.dtype for output in op.outputs],
        name=op.name,
        attrs=attrs | dict(changes or {}),
        op_def=op.op_def,
        compute_device=False,
    )
    if definition.device and "_class" not in definition.attr:
        copy._set_device(definition.device)
    markers.mark_origin(copy, op)
    return copy
