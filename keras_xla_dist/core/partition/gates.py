"""Makes writes to variables conditional, so that a step with a fault can change nothing."""

from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.replicas import distributed_variable, held_by, is_variable
from keras_xla_dist.core.variables.sharded import ShardedVariable

_ADDITIONS = frozenset(
    """
    AssignAddVariableOp AssignSubVariableOp ResourceScatterAdd ResourceScatterSub
    ResourceScatterNdAdd ResourceScatterNdSub
    """.split()
)
_GATED = _ADDITIONS | {"AssignVariableOp", "ResourceScatterUpdate"}


def gate_for(builder: Builder, op: tf.Operation, tensors: Sequence[tf.Tensor]) -> tf.Tensor | None:
    """Notes the writes of `op`. Returns a true, which planning may replace with "no fault"."""
    if op.type in op_facts.VARIABLE_READS or not op.op_def.is_stateful:
        return None
    gate = None
    for handle in (tensor for tensor in tensors if tensor.dtype == tf.resource):
        outer = builder.captured.get(id(handle))
        if outer is None or not is_variable(outer) or id(outer) in builder.recording.seeds:
            continue
        keeps_shape = tf.TensorShape(held_by(outer).shape).is_fully_defined() or isinstance(
            distributed_variable(outer), ShardedVariable
        )
        if (
            op.type in _GATED
            and keeps_shape
            and (builder.guard.is_expected or builder.guard.lookups)
        ):
            gate = sizes.within(
                builder.graph, lambda: tf.compat.v1.placeholder_with_default(True, ())
            )
        builder.guard.writes.append((handle, gate))
    return gate


def gated(op: tf.Operation, tensors: Sequence[tf.Tensor], gate: tf.Tensor) -> list[tf.Tensor]:
    """Returns the inputs of a write that changes nothing unless `gate` is true."""
    *target, value = tensors
    if op.type in _ADDITIONS:
        otherwise = tf.zeros((), value.dtype)
    elif op.type == "AssignVariableOp":
        otherwise = tf.raw_ops.ReadVariableOp(resource=target[0], dtype=value.dtype)
    else:
        otherwise = tf.raw_ops.ResourceGather(
            resource=target[0], indices=target[1], dtype=value.dtype
        )
    return [*target, tf.where(gate, value, otherwise)]
