"""Runs a step eagerly for `run_eagerly=True`, which is meant for debugging.

The first replica runs the whole batch, and the variables that it writes are then copied to the
other replicas.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph.structures import as_tensor
from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.variables.solo import SoloContext, local_writes
from keras_xla_dist.integration import seeds
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import generators_of, optimizers_of
from keras_xla_dist.integration.steps.optimizers import without_repeated_slices


def run_step(engine: Engine, kind: str, batch: Batch) -> Any:
    if engine.has_peers:
        raise ValueError(
            "`run_eagerly=True` does not work across workers. Debug in one process, or use "
            "`jit_compile=False` to train without XLA."
        )
    if batch.uneven_axes:
        raise ValueError(
            "`run_eagerly=True` joins the replicas' batches, but their lengths differ. Pad them "
            "alike, or use `jit_compile=False` to train without XLA."
        )
    model, step_generator = engine.model, engine.step_generator
    with (
        _as_first_replica(engine.replicas),
        hooked(keras_private.BaseOptimizer, "apply", without_repeated_slices),
        hooked(keras_private.seed_generator, "global_seed_generator", lambda _: step_generator),
    ):
        optimizers = optimizers_of(model) if kind == "train" else []
        if any(optimizer.built for optimizer in optimizers):
            generators = [step_generator, *generators_of(model)]
            seeds.restart_from_step(generators, optimizers)
        result = getattr(model, f"{kind}_step")(batch.whole())
    return tf.nest.map_structure(as_tensor, result)


@contextlib.contextmanager
def _as_first_replica(replicas: Replicas) -> Iterator[None]:
    """Runs code as the only replica, then copies what it wrote to the others."""
    if not replicas.has_strategy:
        yield
        return
    written = {}

    def note(variable: Any, value: Any) -> Any:
        written[id(variable)] = variable
        return value

    with (
        replicas.strategy.scope(),
        local_writes(replicas.strategy, note, lambda original, strategy: 1),
        SoloContext(replicas.strategy, 0),
        tf.device(replicas.devices[0]),
    ):
        yield
    for variable in written.values():
        is_metric = isinstance(variable, tf_private.SyncOnReadVariable)
        if isinstance(variable, tf_private.DistributedVariable) and not is_metric:
            for copy in variable.values[1:]:
                copy.assign(variable.values[0])
