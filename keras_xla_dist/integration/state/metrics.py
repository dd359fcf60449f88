"""Reads and restores the state of metrics.

A metric's copies are summed on the host, which is quicker than a collective and obeys the timeout.
"""

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.engine import Engine


def read_together(engine: Engine) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which reading a metric sums it over all replicas of all workers."""

    def read(original: Any, variable: Any) -> Any:
        is_ours = variable.distribute_strategy is engine.replicas.strategy
        is_sum = variable.aggregation == tf.VariableAggregation.SUM
        if not (is_ours and is_sum and tf.executing_eagerly()):
            return original(variable)
        total = _local_total(variable)
        if not engine.has_peers:
            return total
        return tf.add_n([part for (part,) in engine.team.gather_tensors([total], "metric")])

    return tf_private.read_across_replicas.hooked(read)


def read_alone(engine: Engine | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a worker reads metrics alone. The chief's are the totals."""
    if engine is None or not engine.has_peers:
        return contextlib.nullcontext()
    return tf_private.read_across_replicas.hooked(lambda _, variable: _local_total(variable))


def state(engine: Engine) -> list[Any]:
    """Returns each metric's name and values as JSON. All workers must call it."""
    with read_together(engine):
        return [
            [metric.name, [_as_json(variable.numpy()) for variable in metric.variables]]
            for metric in engine.model.metrics
        ]


def fits(engine: Engine, saved: list[Any]) -> bool:
    """Returns whether the model has variables for all of `saved`. Its first step may make some."""
    return len(_matched(engine, saved)) == sum(len(values) for _, values in saved)


def restore(engine: Engine, saved: list[Any]) -> None:
    """Assigns the values from `state`. A summed variable's total goes to the first replica."""
    for variable, value in _matched(engine, saved):
        own, total = variable.value, np.asarray(value).astype(variable.dtype)
        if not isinstance(own, tf_private.SyncOnReadVariable):
            variable.assign(total)
            continue
        for replica, copy in enumerate(own.values, engine.replicas.first_id):
            is_zero = replica and own.aggregation == tf.VariableAggregation.SUM
            copy.assign(np.zeros_like(total) if is_zero else total)


def _matched(engine: Engine, saved: list[Any]) -> list[tuple[keras.Variable, Any]]:
    metrics = engine.model.metrics
    # A default name depends on the metrics made before, so only a changed list goes by name.
    if len(metrics) != len(saved):
        saved = [(metric.name, dict(saved).get(metric.name, [])) for metric in metrics]
    return [
        pair
        for metric, (_, values) in zip(metrics, saved, strict=True)
        if [tuple(variable.shape) for variable in metric.variables] == list(map(np.shape, values))
        for pair in zip(metric.variables, values, strict=True)
    ]


def _as_json(value: Any) -> Any:
    array = np.asarray(value)
    return (array if array.dtype.kind in "biu" else array.astype("float64")).tolist()


def _local_total(variable: Any) -> tf.Tensor:
    return tf.constant(sum(copy.numpy() for copy in variable.values), variable.dtype)
