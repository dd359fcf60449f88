"""Turns the step that one device would run into the step of one replica among several.

One pass visits each recorded operation once, and gives its results a placement. An operation
without a rule runs whole on every replica: a missing rule costs speed, and never a wrong weight.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import bodies, copying, marks, op_facts
from keras_xla_dist.core.partition import (
    control,
    emitting,
    extremes,
    folding,
    host,
    lookups,
    on_shards,
    randomness,
    ranges,
    sizes,
    state,
    uneven,
)
from keras_xla_dist.core.partition.builder import Builder, Position
from keras_xla_dist.core.partition.rules import RULES, lists, special
from keras_xla_dist.core.partition.values import LOCAL, REPLICATED, NoRule, Source, Value, value_of
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import distributed_variable
from keras_xla_dist.core.variables.sharded import ShardedVariable

_ALIASES = op_facts.ALIASES - {"EnsureShape"}  # That one is a check.


def partition(builder: Builder, arguments: Sequence[Value]) -> list[Value]:
    """Builds a replica's step in the current graph, and returns the recorded step's outputs."""
    recorded = builder.recording.graph
    builder.partition_body = functools.partial(_partition_body, builder)
    values = dict(zip(map(id, recorded.inputs), arguments, strict=False))
    for outer, inner in recorded.captures:
        values[id(inner)] = _captured(builder, outer, inner)
    late = zip(
        recorded.deferred_external_captures, recorded.deferred_internal_captures, strict=True
    )
    for make, inner in late:
        spec = tf.nest.map_structure(tf.type_spec_from_value, inner)
        again = builder.graph.capture_call_time_value(make, spec)
        for old, new in zip(*(tf.nest.flatten(t, True) for t in (inner, again)), strict=True):
            values[id(old)] = value_of(new, REPLICATED, Source.VARIABLES)
    outputs = _visit_all(builder, recorded, values)
    builder.visits.append((builder.graph.num_operations(), None))
    return outputs


def _captured(builder: Builder, outer: tf.Tensor, inner: tf.Tensor) -> Value:
    shape = tuple(inner.shape) if op_facts.is_static(inner) else None
    source = Source.VARIABLES if inner.dtype == tf.resource else Source.CONSTANTS
    distributed = distributed_variable(outer)
    own = distributed.values[0].handle if isinstance(distributed, ShardedVariable) else outer
    make = sizes.deferred(lambda: builder.graph.capture(own))
    variable = state.variable_of(builder, outer, make)
    return Value(make, REPLICATED, shape, inner.dtype, source, variable=variable)


def _partition_body(builder: Builder, graph: Any, arguments: Sequence[Value]) -> list[Value]:
    return _visit_all(builder, graph, dict(zip(map(id, graph.inputs), arguments, strict=False)))


def _visit_all(builder: Builder, graph: Any, values: dict[int, Value]) -> list[Value]:
    outer, recording = builder.at, builder.recording
    around = (outer.op, *outer.around) if outer.op else ()
    try:
        for op in op_facts.live_operations(graph, builder.stand_ins):
            if op.outputs and id(op.outputs[0]) in values:
                continue
            if op.outputs and id(op.outputs[0]) in builder.stand_ins:
                for tensor in op.outputs:
                    stand_in = values[id(builder.stand_ins[id(tensor)])]
                    values[id(tensor)] = emitting.refined(stand_in, tensor)
                continue
            is_verbatim = outer.is_verbatim or op in recording.scaled_ops
            is_backward = outer.is_backward or op in recording.backward_ops
            builder.at = Position(is_verbatim, op, around, is_backward, False, outer.paths_differ)
            if not around:
                builder.visits.append((builder.graph.num_operations(), op))
            inputs = [values[id(tensor)] for tensor in op.inputs]
            if builder.shards:
                inputs = on_shards.prepared(builder, op, inputs)
            if recording.scaled_ops:
                inputs = [emitting.with_rows(builder, value) for value in inputs]
            for value in inputs if op.type not in op_facts.VARIABLE_READS else ():
                if value.variable:
                    value.variable.is_written = True
            results: Sequence[Value] | None = None
            if op.type == "Equal":
                results = extremes.compare(builder, op, lambda tensor: values[id(tensor)])
            results = results or _visit(builder, op, inputs)
            if builder.shards:
                results = on_shards.finished(builder, op, inputs, results)
            if recording.scaled_ops:
                results = [_noting_shares(builder, op, inputs, value) for value in results]
            values.update(zip(map(id, op.outputs), results, strict=True))
            builder.check_padding()
    finally:
        builder.at = outer
    return [values[id(tensor)] for tensor in graph.outputs]


def _visit(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Sequence[Value]:
    kind = op.type
    if kind == "Const":
        return [_constant(builder, op)]
    if kind == "NoOp":
        return []
    if kind in _ALIASES:
        if noted := builder.recording.noted_rule(op):
            return noted(builder, op, inputs)
        if not marks.mark_of(op):
            return list(map(emitting.refined, inputs, op.outputs))
    if kind == "FakeParam":
        return control.stand_in(builder, op, inputs)
    if kind in op_facts.CONTROL_FLOW:
        partition_bodies = special.check if bodies.is_assertion(op) else control.partition
        with on_shards.gathered_ahead(builder, op, inputs):
            return partition_bodies(builder, op, inputs)
    if tf_private.get_function.of(op.graph)(kind) is not None:  # As TensorFlow 1 calls, in CTC.
        return control.inline(builder, op, inputs, bodies.called(op, kind))
    if randomness.is_draw(op):
        return randomness.draw(builder, op, inputs)
    inputs = ranges.tested(builder, op, inputs)
    if inputs and (results := state.use(builder, op, inputs)) is not None:
        return results
    if builder.shards and lookups.is_lookup(builder, op, inputs):
        return lookups.look_up(builder, op, inputs)
    if builder.at.is_verbatim or any(value.placement is LOCAL for value in inputs):
        return emitting.run_locally(builder, op, inputs)
    if (results := folding.fold(builder, op, inputs)) is not None:
        return results
    if (results := uneven.on_own_terms(builder, op, inputs)) is not None:
        return results
    is_of_lists = kind in ("AddN", "ZerosLike") and inputs[0].dtype == tf.variant
    if rule := lists.combine if is_of_lists else RULES.get(kind):
        with contextlib.suppress(NoRule):
            return rule(builder, op, inputs)
    return _default(builder, op, inputs)


def _default(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Sequence[Value]:
    rows = builder.config.typical_rows
    numbers = [n for value in inputs if value.entries is not None for n in value.entries.flat]
    has_batch_size = any(isinstance(n, int) and n >= rows > 1 and n % rows == 0 for n in numbers)
    if has_batch_size and op.type in RULES and any(value.split for value in inputs):
        builder.ask_for_rows()
    if host.is_effect(op):
        return host.run_once(builder, op, inputs)
    values = emitting.run_whole(builder, op, inputs)
    if values and values[0].placement is REPLICATED:
        builder.count_arithmetic(inputs, values[0].tensor, is_whole=True)
    return values


def _constant(builder: Builder, op: tf.Operation) -> Value:
    recorded = op.outputs[0]
    shape = tuple(recorded.shape)
    make = sizes.deferred(lambda: copying.copy_op(op, []).outputs[0])
    value = Value(make, REPLICATED, shape, recorded.dtype)
    if (builder.splits_rows or builder.shards) and folding.is_small_integer(recorded.dtype, shape):
        value.entries = folding.as_entries(tf.make_ndarray(op.get_attr("value")))
    return value


def _noting_shares(builder: Builder, op: tf.Operation, inputs: list[Value], value: Value) -> Value:
    """Marks the scalars that add up, over the replicas, to what the step means."""
    if value.placement is not LOCAL or value in inputs or value.tensor.shape.rank != 0:
        return value
    reduces_rows = (
        builder.at.is_verbatim
        and value.dtype.is_floating
        and any(
            (v.split or v.placement is LOCAL) and not op_facts.is_static(v.tensor) for v in inputs
        )
    )
    inherits = any(v.is_share for v in inputs) and not op_facts.scales_by(
        op, builder.replicas.count
    )
    return dataclasses.replace(value, is_share=reduces_rows or inherits)
