"""Runs a model's `train_step` outside `fit`, with the meaning that it has there."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.replica_call import ReplicaCall
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.setting import Lengths
from keras_xla_dist.core.tracing.trace import Trace, partition
from keras_xla_dist.training import alignment
from keras_xla_dist.training.engine import Engine
from keras_xla_dist.training.steps.log import Variant
from keras_xla_dist.training.steps.recording import record_model_step


def call_train_step(engine: Engine, step: Callable[[Any], Any], data: Any) -> Any:
    is_split = engine.replicas.count > 1

    def trace(replicas: Replicas, specs: Any, for_xla: bool) -> Trace:
        # Nothing says that these shards are alike, or that each has rows.
        setting = engine.setting(for_xla, lengths=Lengths.UNKNOWN, some_idle=is_split)
        return partition(
            *record_model_step(engine, "train", step, specs, setting, Variant()), specs, setting
        )

    call = engine.traces(
        "train",
        "direct",
        lambda: ReplicaCall(trace, engine.notices, engine.options.max_shapes, is_split),
    )
    context = tf.distribute.get_replica_context()
    if not engine.has_peers or context is None or not tf.distribute.has_strategy():
        return call(data, engine.effective_mode())[0]
    aligned = context.merge_call(functools.partial(_align, engine, call), args=(data,))
    with tf.control_dependencies(aligned):
        return call(data, engine.effective_mode())[0]


def _align(engine: Engine, call: ReplicaCall, strategy: Any, data: Any) -> list[tf.Tensor]:
    """Returns what the step must wait for, in the user's graph, until the workers are equal."""
    trace = functools.partial(call.program, strategy, data, engine.effective_mode())
    if tf.executing_eagerly():
        alignment.before_step(engine, trace)
        return []
    return [alignment.before_step_in_graph(engine, trace)]
