"""Partitions the reads and writes of variables.

It keeps variables equal on all replicas, and metrics equal to what one device would compute.
"""

from collections.abc import Callable

import tensorflow as tf

from keras_xla_dist.core.config import WrittenFor
from keras_xla_dist.core.graph import copying, marks, op_facts
from keras_xla_dist.core.partition import emitting, exchange, moves, on_shards, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    SUM,
    CannotShard,
    Holding,
    Source,
    Value,
    Variable,
    highest_source,
    local,
    value_of,
)
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import distributed_variable, held_by, is_variable
from keras_xla_dist.core.variables.sharded import ShardedVariable

_METRICS = "metrics"
_STATE = "per-replica state"


def variable_of(
    builder: Builder, handle: tf.Tensor, inner: Callable[[], tf.Tensor]
) -> Variable | None:
    """Describes a captured tensor, if it is the handle of a variable."""
    if not is_variable(handle):
        return None
    distributed = distributed_variable(handle)
    holding = builder.recording.holdings.get(id(handle), Holding.EQUAL)
    if isinstance(distributed, ShardedVariable):
        if distributed.distribute_strategy is not builder.replicas.strategy:
            raise CannotShard(distributed, "under another strategy than its own")
        if holding is not Holding.EQUAL:
            raise CannotShard(distributed, "as each replica's own")
        handle, holding = distributed.values[0].handle, Holding.BLOCKS
    elif isinstance(distributed, tf_private.SyncOnReadVariable):
        holding = Holding.SUM if distributed.aggregation == tf.VariableAggregation.SUM else holding
    builder.variables.append(Variable(handle, inner, distributed, holding))
    return builder.variables[-1]


def use(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value] | None:
    """Partitions an operation on a variable. Returns None for a read that is like any other."""
    variable, is_like_one_device = inputs[0].variable, builder.config.is_like_one_device
    if variable is None or builder.replicas.count == 1:
        return None
    if variable.holding is Holding.BLOCKS:
        return on_shards.use_variable(builder, op, inputs, variable)
    if variable.holding is Holding.MEAN:
        return _use_own_share(builder, op, inputs, variable)
    if variable.holding is Holding.SUM and is_like_one_device:
        _pool(builder, variable)
    elif variable.holding is not Holding.EQUAL:
        variable.has_diverged = True
    if op.type == "ReadVariableOp" and variable.term is not None and not variable.is_written:
        (value,) = emitting.run_whole(builder, op, inputs)
        value.forms[SUM] = variable.term  # What adds to the metric need not wait for the pooling.
        return [value]
    if op.type in op_facts.VARIABLE_READS:
        return _read(builder, op, inputs, variable) if variable.has_diverged else None

    arguments = [emitting.one_device_sizes(builder, value) for value in inputs[1:]]
    is_local = any(value.placement is LOCAL for value in arguments)
    is_common = variable.is_pooled or (
        is_like_one_device and builder.replicas.share(variable.handle)
    )
    paths_differ = builder.at.paths_differ
    if is_local and is_common and op.type in op_facts.VARIABLE_ASSIGNMENTS and not paths_differ:
        before = _own_copy(variable) if op.type == "AssignVariableOp" else None
        arguments = [settled(builder, arguments[0], _METRICS, before)]
    elif is_local or paths_differ:
        variable.has_diverged = True
    tensors = [builder.require_agreement(moves.whole(builder, value)) for value in arguments]
    placement = LOCAL if variable.has_diverged else REPLICATED
    return emitting.emit(op, [variable.inner(), *tensors], placement, highest_source(inputs))


def settled(builder: Builder, value: Value, label: str, before: tf.Tensor | None = None) -> Value:
    """Returns one value for a log or a metric's new state, where each replica has its own."""
    if not value.is_share:
        return value_of(exchange.agree(builder, value.tensor, label), REPLICATED, Source.BATCH)
    change = value.tensor if before is None else value.tensor - before
    (total,) = exchange.all_sum(
        builder, [exchange.only_if(builder.rows.refuse_padding(), change)], label
    )
    return value_of(total if before is None else before + total, REPLICATED, Source.BATCH)


def finish(builder: Builder) -> None:
    """Ends the step with the writes that make the replicas agree again."""
    for variable in builder.variables:
        must_agree = variable.holding is Holding.EQUAL or variable.is_pooled
        if variable.has_diverged and must_agree and variable.distributed is not None:
            _write(variable, exchange.agree(builder, _own_copy(variable), _STATE))
        if variable.is_pooled:
            _write(variable, exchange.only_if(builder.is_first, _own_copy(variable)))


def _use_own_share(
    builder: Builder, op: tf.Operation, inputs: list[Value], variable: Variable
) -> list[Value]:
    count = builder.replicas.count
    if op.type == "ReadVariableOp":
        return [
            emitting.describe(_own_copy(variable) / count, op.outputs[0], SUM, Source.VARIABLES)
        ]
    if op.type in op_facts.VARIABLE_ASSIGNMENTS and inputs[1].placement == SUM:
        return emitting.emit(op, [variable.inner(), inputs[1].tensor * count], SUM, Source.BATCH)
    if op.type != "AssignVariableOp":
        term = _own_copy(variable) / count
        _write(variable, exchange.all_sum(builder, [term], marks.ACCUMULATED)[0])
    return emitting.run_whole(builder, op, inputs)


def _read(
    builder: Builder, op: tf.Operation, inputs: list[Value], variable: Variable
) -> list[Value]:
    """Reads a variable whose copies differ."""
    (own,) = copying.copy_op(op, [moves.move(builder, value, LOCAL) for value in inputs]).outputs
    if op.type == "VariableShape":
        return [emitting.describe(own, op.outputs[0], REPLICATED, Source.VARIABLES)]
    own.set_shape(op.outputs[0].shape if op.type == "ReadVariableOp" else None)
    is_for_replicas = builder.at.is_verbatim or builder.config.written_for is WrittenFor.REPLICA
    if variable.holding is Holding.OWN or is_for_replicas:
        return [local(own)]
    if op.type != "ReadVariableOp":
        _write(variable, exchange.agree(builder, _own_copy(variable), _STATE))
        return emitting.run_whole(builder, op, inputs)
    value = value_of(exchange.agree(builder, own, _STATE), REPLICATED, Source.VARIABLES)
    value.forms[LOCAL] = own
    return [value]


def _pool(builder: Builder, variable: Variable) -> None:
    """Gives every replica a metric's whole state, by an all-reduce, for the length of the step.

    Outside a step TensorFlow reads the sum of the copies, so `finish` leaves the state with the
    first replica.
    """

    def add_up() -> None:
        variable.term = _own_copy(variable)
        _write(variable, exchange.all_sum(builder, [variable.term], _METRICS)[0])

    if not variable.is_pooled:
        sizes.within(builder.graph, add_up)


def _own_copy(variable: Variable) -> tf.Tensor:
    held = held_by(variable.handle)
    value = tf.raw_ops.ReadVariableOp(resource=variable.inner(), dtype=held.dtype)
    value.set_shape(held.shape)
    return value


def _write(variable: Variable, tensor: tf.Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=variable.inner(), value=tensor)
