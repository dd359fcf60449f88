"""Copies an operation into the graph under construction, with the functions that it calls."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import bodies, marks
from keras_xla_dist.core.private.tf_private import ABOUT_THE_GRAPH, COLOCATION, tf_private


def copy_op(
    op: tf.Operation, inputs: Sequence[tf.Tensor], changes: Mapping[str, Any] | None = None
) -> tf.Operation:
    """Copies `op` with other inputs, and keeps its name, its mark and its source line.

    `changes` overrides some of its attributes.
    """
    graph, definition = tf.compat.v1.get_default_graph(), op.node_def
    attrs = {name: value for name, value in definition.attr.items() if name not in ABOUT_THE_GRAPH}
    for function in bodies.functions_called(op.graph, definition):
        tf_private.add_function.of(graph)(function)
    copy = tf_private.create_op.of(graph)(
        op.type,
        list(inputs),
        name=op.name,
        attrs=attrs | dict(changes or {}),
        compute_device=False,
    )
    if definition.device and COLOCATION not in definition.attr:
        tf_private.set_device.of(copy)(definition.device)
    marks.set_origin(copy, op)
    marks.attach(copy, marks.mark_of(op))
    return copy
