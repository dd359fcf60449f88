"""Runs a model's `train_step` outside `fit`, with the same result as inside it.

This serves custom loops that call it directly or through `strategy.run`. With several workers,
their variables are made equal before the step.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import Lengths, StepConfig
from keras_xla_dist.core.partition.recording import Recording
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.run.replica_call import ReplicaCall, Rows
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.steps.log import Variant
from keras_xla_dist.integration.steps.recordings import record_model_step
from keras_xla_dist.integration.workers import alignment


def call_train_step(engine: Engine, step: Callable[[Any], Any], data: Any) -> Any:
    """Records and compiles `step` if necessary, and runs it on this replica's `data`."""

    def make_call() -> ReplicaCall:
        count_rows = functools.partial(_count_rows, engine) if engine.replicas.count > 1 else None
        record = functools.partial(_record, engine, step)
        return ReplicaCall(record, engine.notices, engine.options.max_shapes, count_rows)

    if tf.executing_eagerly():
        trained = tuple(map(id, engine.model.trainable_weights))
        call = engine.traces("train", ("direct", trained), make_call)
    else:  # The caller's own tracing decides when the step's Python runs again.
        call = make_call()
    context = tf.distribute.get_replica_context()
    if not engine.has_peers or context is None or not tf.distribute.has_strategy():
        return call(data, engine.effective_mode())[0]
    aligned = context.merge_call(functools.partial(_align, engine, call), args=(data,))
    with tf.control_dependencies(aligned):
        return call(data, engine.effective_mode())[0]


def _align(engine: Engine, call: ReplicaCall, strategy: Any, data: Any) -> list[tf.Tensor]:
    """Makes the workers' variables equal. In a graph, returns the tensors that the step awaits."""
    trace = functools.partial(call.program, strategy, data, engine.effective_mode())
    if tf.executing_eagerly():
        alignment.before_step(engine, trace)
        return []
    return [alignment.before_step_in_graph(engine, trace)]


def _count_rows(engine: Engine, own: Rows) -> Rows:
    """Returns the row counts of all the job's replicas, or None if they are unknown.

    Workers trace their graphs at different times, so they can ask each other only in eager mode.
    """
    if not engine.has_peers or not tf.executing_eagerly():
        return None if engine.has_peers else own
    table = engine.team.gather_integers(own or [-1] * len(engine.replicas.devices), "rows")
    return None if table.min() < 0 else tuple(table.ravel().tolist())


def _record(
    engine: Engine,
    step: Callable[[Any], Any],
    replicas: Replicas,
    specs: Any,
    rows: Rows,
    for_xla: bool,
) -> tuple[Recording, StepConfig]:
    def with_rows(spec: Any) -> Any:
        has_rows = isinstance(spec, tf.TensorSpec) and spec.shape.rank
        return tf.TensorSpec([sum(rows or ()), *spec.shape[1:]], spec.dtype) if has_rows else spec

    # Nothing says that these shards are alike, or that each has rows.
    config = engine.config(for_xla, lengths=Lengths.UNKNOWN, some_idle=replicas.count > 1)
    shown, knows_rows = specs, False
    if rows:
        config = dataclasses.replace(config, typical_rows=sum(rows), fewest_rows=min(rows))
        is_one_batch = all(spec.shape[1:].is_fully_defined() for spec in _with_rows(specs))
        if knows_rows := is_one_batch and any(rows) and not config.scales_its_loss:
            shown = tf.nest.map_structure(with_rows, specs)
    return record_model_step(engine, "train", step, shown, config, Variant(), knows_rows), config


def _with_rows(specs: Any) -> list[tf.TypeSpec]:
    leaves = tf.nest.flatten(specs)
    return [leaf for leaf in leaves if isinstance(leaf, tf.TypeSpec) and leaf.shape.rank]
