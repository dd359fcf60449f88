"""Runs a model's `train_step` outside `fit`, with the meaning that it has there."""

from collections.abc import Callable
from typing import Any

from keras_xla_dist.core.replica_call import ReplicaCall
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.setting import Lengths
from keras_xla_dist.core.tracing.trace import Trace, partition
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
    return call(data, engine.effective_mode())[0]
