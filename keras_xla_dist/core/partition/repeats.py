"""Recognises scalars that the step has computed before.

An optimizer works out its rate and its corrections anew for each variable. That is a third of a
small model's graph, and each later stage would spend its time on every copy.
"""

from collections.abc import Hashable

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.partition.values import REPLICATED, Source, Value

_ARITHMETIC = frozenset({"AddV2", "Sub", "Mul", "RealDiv", "Pow", "Sqrt", "Cast"})


def key_of(op: tf.Operation, inputs: list[Value]) -> Hashable:
    """Returns what is equal for operations of one graph with the same result, or else None."""
    kind, operands = op.type, tuple(inputs)
    details: Hashable
    if kind == "ReadVariableOp":
        variable = inputs[0].variable
        details = variable.version if variable and variable.is_plain else None
    elif kind in _ARITHMETIC and all(_is_common_scalar(value) for value in inputs):
        details = op.outputs[0].dtype, kind == "Cast" and op.get_attr("Truncate")
    elif kind == "Const" and op.outputs[0].shape.rank == 0:
        details = op.get_attr("value").SerializeToString()
    else:
        return None
    is_scalar = op.outputs[0].shape.rank == 0
    return (kind, operands, details, op.device) if details is not None and is_scalar else None


def note_writes(op: tf.Operation, inputs: list[Value]) -> None:
    for value in inputs if op.type not in op_facts.VARIABLE_READS else ():
        if value.variable:
            value.variable.version += 1


def _is_common_scalar(value: Value) -> bool:
    return value.shape == () and value.placement is REPLICATED and value.source < Source.BATCH
