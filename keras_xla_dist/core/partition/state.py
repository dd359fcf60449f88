"""Keeps variables equal on all replicas, and metrics equal to one device's."""

from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import WrittenFor
from keras_xla_dist.core.graph import markers, op_facts
from keras_xla_dist.core.partition import emitting, exchange, moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    SUM,
    Source,
    Value,
    highest_source,
    local,
    value_of,
)
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import distributed_variable, is_variable
from keras_xla_dist.core.variables.sharded import ShardedVariable

_METRICS = "metrics"
_STATE = "per-replica state"


def use(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value] | None:
    """Partitions an operation on a variable. Returns None for a read that is like any other."""
    handle = inputs[0]
    outer = builder.handles.get(handle)
    if outer is None or builder.replicas.count == 1 or not is_variable(outer):
        return None
    variable = distributed_variable(outer)
    if isinstance(variable, ShardedVariable):
        return _use_block(builder, op, inputs, variable)
    if id(outer) in builder.recording.averaged_variables:
        return _use_own_share(builder, op, inputs, variable)
    is_metric = _is_summed_on_read(variable)
    if is_metric and builder.config.is_like_one_device:
        _pool(builder, handle)
    elif is_metric or id(outer) in builder.recording.private_variables:
        builder.diverged[handle] = None
    if op.type in op_facts.VARIABLE_READS:
        return _read(builder, op, inputs) if handle in builder.diverged else None

    arguments = [emitting.one_device_sizes(builder, value) for value in inputs[1:]]
    is_local = any(value.placement is LOCAL for value in arguments)
    is_common = builder.config.is_like_one_device and (is_metric or builder.replicas.share(outer))
    if (
        is_local
        and is_common
        and op.type in op_facts.VARIABLE_ASSIGNMENTS
        and not builder.paths_differ
    ):
        before = _own_copy(handle, arguments[0].dtype) if op.type == "AssignVariableOp" else None
        arguments = [settled(builder, arguments[0], _METRICS, before)]
    elif is_local or builder.paths_differ:
        builder.diverged[handle] = None
    tensors = [builder.require_agreement(moves.whole(builder, value)) for value in arguments]
    results = emitting.emit(builder, op, [handle.tensor, *tensors])
    placement = LOCAL if handle in builder.diverged else REPLICATED
    pairs = zip(results, op.outputs, strict=True)
    return [emitting.describe(*pair, placement, highest_source(inputs)) for pair in pairs]


def settled(builder: Builder, value: Value, label: str, before: tf.Tensor | None = None) -> Value:
    """Returns one value for a log or a metric's new state, where each replica has its own."""
    if not value.is_share:
        return value_of(exchange.agree(builder, value.tensor, label), REPLICATED, Source.BATCH)
    change = value.tensor if before is None else value.tensor - before
    (total,) = exchange.all_sum(builder, [exchange.only_if(builder.rows.is_real, change)], label)
    return value_of(total if before is None else before + total, REPLICATED, Source.BATCH)


def finish(builder: Builder) -> None:
    """Ends the step with the writes that make the replicas agree again."""
    for handle in builder.diverged:
        outer = builder.handles[handle]
        variable = distributed_variable(outer)
        is_own = not builder.config.is_like_one_device and _is_summed_on_read(variable)
        if (
            variable is not None
            and not is_own
            and id(outer) not in builder.recording.private_variables
        ):
            _write(
                builder, handle, exchange.agree(builder, _own_copy(handle, variable.dtype), _STATE)
            )
    is_first = lambda: tf.equal(builder.layout.replica_id, 0)  # noqa: E731
    for handle in builder.pooled:
        dtype = distributed_variable(builder.handles[handle]).dtype
        _write(builder, handle, exchange.only_if(is_first, _own_copy(handle, dtype)))


def _use_block(
    builder: Builder, op: tf.Operation, inputs: list[Value], variable: ShardedVariable
) -> list[Value]:
    shape, (handle, *arguments) = tuple(variable.shape), inputs
    is_local = builder.paths_differ or any(value.placement is LOCAL for value in arguments)
    if is_local or op.type not in {"ReadVariableOp", *op_facts.VARIABLE_ASSIGNMENTS}:
        use = "in a way that differs between replicas" if is_local else f"through {op.type}"
        raise ValueError(
            f"The optimizer cannot be sharded, because the step uses '{variable.name}' {use}. "
            "Compile with `Options(shard=None)`."
        )
    split = builder.shards[shape]
    blocks = [moves.move(builder, value, split) for value in arguments]
    return [
        emitting.describe(result, op.outputs[0], split, Source.VARIABLES, shape)
        for result in emitting.emit(builder, op, [handle.tensor, *blocks])
    ]


def _use_own_share(
    builder: Builder, op: tf.Operation, inputs: list[Value], variable: Any
) -> list[Value]:
    """For a variable that stands for the mean of its copies."""
    (handle, *arguments), count = inputs, builder.replicas.count
    if op.type == "ReadVariableOp":
        # A branch's function forgets its variables' shapes, which packing needs.
        term = tf.ensure_shape(_own_copy(handle, variable.dtype), variable.shape) / count
        return [emitting.describe(term, op.outputs[0], SUM, Source.VARIABLES)]
    if op.type in op_facts.VARIABLE_ASSIGNMENTS and arguments[0].placement == SUM:
        return emitting.emit(builder, op, [handle.tensor, arguments[0].tensor * count])
    if op.type != "AssignVariableOp":
        term = _own_copy(handle, variable.dtype) / count
        _write(builder, handle, exchange.all_sum(builder, [term], markers.ACCUMULATED)[0])
    return emitting.run_whole(builder, op, inputs)


def _read(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Reads a variable whose copies differ."""
    handle, dtype = inputs[0], op.outputs[0].dtype
    is_private = id(builder.handles[handle]) in builder.recording.private_variables
    (own,) = emitting.emit(builder, op, [moves.move(builder, value, LOCAL) for value in inputs])
    if op.type == "VariableShape":
        return [emitting.describe(own, op.outputs[0], REPLICATED, Source.VARIABLES)]
    own.set_shape(op.outputs[0].shape if op.type == "ReadVariableOp" else None)
    if is_private or builder.is_verbatim or builder.config.written_for is WrittenFor.REPLICA:
        return [local(own)]
    if op.type != "ReadVariableOp":
        _write(builder, handle, exchange.agree(builder, _own_copy(handle, dtype), _STATE))
        return emitting.run_whole(builder, op, inputs)
    value = value_of(exchange.agree(builder, own, _STATE), REPLICATED, Source.VARIABLES)
    value.forms[LOCAL] = own
    return [value]


def _pool(builder: Builder, handle: Value) -> None:
    """Gives every replica a metric's whole state for the length of the step.

    Outside a step TensorFlow reads the sum of the copies, so `finish` leaves the state with the
    first replica.
    """

    def add_up() -> None:
        own = _own_copy(handle, distributed_variable(builder.handles[handle]).dtype)
        _write(builder, handle, exchange.all_sum(builder, [own], _METRICS)[0])

    if handle not in builder.pooled:
        builder.pooled[handle] = None
        sizes.within(builder.graph, add_up)


def _own_copy(handle: Value, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle.tensor, dtype=dtype)


def _write(builder: Builder, handle: Value, tensor: tf.Tensor) -> None:
    builder.guard.writes.append((handle.tensor, None))
    tf.raw_ops.AssignVariableOp(resource=handle.tensor, value=tensor)


def _is_summed_on_read(variable: Any) -> bool:
    return (
        isinstance(variable, tf_private.SyncOnReadVariable)
        and variable.aggregation == tf.VariableAggregation.SUM
    )
