"""Keeps variables equal on all replicas, and metrics equal to one device's."""

from typing import Any

import tensorflow as tf

from keras_xla_dist.core import markers, op_facts
from keras_xla_dist.core.partitioning import emitting, exchange, moves, sizes
from keras_xla_dist.core.partitioning.site import Site
from keras_xla_dist.core.partitioning.values import (
    LOCAL,
    REPLICATED,
    SUM,
    Source,
    Value,
    highest_source,
    local,
    value_of,
)
from keras_xla_dist.core.replicas import distributed_variable, is_variable
from keras_xla_dist.core.setting import Meaning
from keras_xla_dist.core.sharded import ShardedVariable
from keras_xla_dist.core.tf_private import tf_private

_METRICS = "metrics"
_STATE = "per-replica state"


def use(site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value] | None:
    """Partitions an operation on a variable. Returns None for a read that is like any other."""
    handle = inputs[0]
    outer = site.handles.get(handle)
    if outer is None or site.replicas.count == 1 or not is_variable(outer):
        return None
    variable = distributed_variable(outer)
    if isinstance(variable, ShardedVariable):
        return _use_block(site, op, inputs, variable)
    if id(outer) in site.recording.averaged_variables:
        return _use_own_share(site, op, inputs, variable)
    is_metric = _is_summed_on_read(variable)
    if is_metric and site.setting.is_like_one_device:
        _pool(site, handle)
    elif is_metric or id(outer) in site.recording.private_variables:
        site.diverged[handle] = None
    if op.type in op_facts.VARIABLE_READS:
        return _read(site, op, inputs) if handle in site.diverged else None

    arguments = [emitting.one_device_sizes(site, value) for value in inputs[1:]]
    is_local = any(value.placement is LOCAL for value in arguments)
    is_common = site.setting.is_like_one_device and (is_metric or site.replicas.share(outer))
    if (
        is_local
        and is_common
        and op.type in op_facts.VARIABLE_ASSIGNMENTS
        and not site.paths_differ
    ):
        before = _own_copy(handle, arguments[0].dtype) if op.type == "AssignVariableOp" else None
        arguments = [settled(site, arguments[0], _METRICS, before)]
    elif is_local or site.paths_differ:
        site.diverged[handle] = None
    tensors = [site.require_agreement(moves.whole(site, value)) for value in arguments]
    results = emitting.emit(site, op, [handle.tensor, *tensors])
    placement = LOCAL if handle in site.diverged else REPLICATED
    pairs = zip(results, op.outputs, strict=True)
    return [emitting.describe(*pair, placement, highest_source(inputs)) for pair in pairs]


def settled(site: Site, value: Value, label: str, before: tf.Tensor | None = None) -> Value:
    """Returns one value for a log or a metric's new state, where each replica has its own."""
    if not value.is_share:
        return value_of(exchange.agree(site, value.tensor, label), REPLICATED, Source.BATCH)
    change = value.tensor if before is None else value.tensor - before
    (total,) = exchange.all_sum(site, [exchange.only_if(site.rows.is_real, change)], label)
    return value_of(total if before is None else before + total, REPLICATED, Source.BATCH)


def finish(site: Site) -> None:
    """Ends the step with the writes that make the replicas agree again."""
    for handle in site.diverged:
        outer = site.handles[handle]
        variable = distributed_variable(outer)
        is_own = not site.setting.is_like_one_device and _is_summed_on_read(variable)
        if (
            variable is not None
            and not is_own
            and id(outer) not in site.recording.private_variables
        ):
            _write(site, handle, exchange.agree(site, _own_copy(handle, variable.dtype), _STATE))
    is_first = lambda: tf.equal(site.layout.replica_id, 0)  # noqa: E731
    for handle in site.pooled:
        dtype = distributed_variable(site.handles[handle]).dtype
        _write(site, handle, exchange.only_if(is_first, _own_copy(handle, dtype)))


def _use_block(
    site: Site, op: tf.Operation, inputs: list[Value], variable: ShardedVariable
) -> list[Value]:
    shape, (handle, *arguments) = tuple(variable.shape), inputs
    is_local = site.paths_differ or any(value.placement is LOCAL for value in arguments)
    if is_local or op.type not in {"ReadVariableOp", *op_facts.VARIABLE_ASSIGNMENTS}:
        use = "in a way that differs between replicas" if is_local else f"through {op.type}"
        raise ValueError(
            f"The optimizer cannot be sharded, because the step uses '{variable.name}' {use}. "
            "Compile with `Options(shard=None)`."
        )
    split = site.shards[shape]
    blocks = [moves.move(site, value, split) for value in arguments]
    return [
        emitting.describe(result, op.outputs[0], split, Source.VARIABLES, shape)
        for result in emitting.emit(site, op, [handle.tensor, *blocks])
    ]


def _use_own_share(site: Site, op: tf.Operation, inputs: list[Value], variable: Any) -> list[Value]:
    """For a variable that stands for the mean of its copies."""
    (handle, *arguments), count = inputs, site.replicas.count
    if op.type == "ReadVariableOp":
        # A branch's function forgets its variables' shapes, which packing needs.
        term = tf.ensure_shape(_own_copy(handle, variable.dtype), variable.shape) / count
        return [emitting.describe(term, op.outputs[0], SUM, Source.VARIABLES)]
    if op.type in op_facts.VARIABLE_ASSIGNMENTS and arguments[0].placement == SUM:
        return emitting.emit(site, op, [handle.tensor, arguments[0].tensor * count])
    if op.type != "AssignVariableOp":
        term = _own_copy(handle, variable.dtype) / count
        _write(site, handle, exchange.all_sum(site, [term], markers.ACCUMULATED)[0])
    return emitting.run_whole(site, op, inputs)


def _read(site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Reads a variable whose copies differ."""
    handle, dtype = inputs[0], op.outputs[0].dtype
    is_private = id(site.handles[handle]) in site.recording.private_variables
    (own,) = emitting.emit(site, op, [moves.move(site, value, LOCAL) for value in inputs])
    if op.type == "VariableShape":
        return [emitting.describe(own, op.outputs[0], REPLICATED, Source.VARIABLES)]
    own.set_shape(op.outputs[0].shape if op.type == "ReadVariableOp" else None)
    if is_private or site.is_verbatim or site.setting.meaning is Meaning.REPLICA:
        return [local(own)]
    if op.type != "ReadVariableOp":
        _write(site, handle, exchange.agree(site, _own_copy(handle, dtype), _STATE))
        return emitting.run_whole(site, op, inputs)
    value = value_of(exchange.agree(site, own, _STATE), REPLICATED, Source.VARIABLES)
    value.forms[LOCAL] = own
    return [value]


def _pool(site: Site, handle: Value) -> None:
    """Gives every replica a metric's whole state for the length of the step.

    Outside a step TensorFlow reads the sum of the copies, so `finish` leaves the state with the
    first replica.
    """

    def add_up() -> None:
        own = _own_copy(handle, distributed_variable(site.handles[handle]).dtype)
        _write(site, handle, exchange.all_sum(site, [own], _METRICS)[0])

    if handle not in site.pooled:
        site.pooled[handle] = None
        sizes.within(site.graph, add_up)


def _own_copy(handle: Value, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle.tensor, dtype=dtype)


def _write(site: Site, handle: Value, tensor: tf.Tensor) -> None:
    site.guard.writes.append((handle.tensor, None))
    tf.raw_ops.AssignVariableOp(resource=handle.tensor, value=tensor)


def _is_summed_on_read(variable: Any) -> bool:
    return (
        isinstance(variable, tf_private.SyncOnReadVariable)
        and variable.aggregation == tf.VariableAggregation.SUM
    )
