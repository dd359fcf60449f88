"""Sums a metric's copies on the host: quicker than a collective, and within the timeout."""

import contextlib
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.training.engine import Engine


def read_together(engine: Engine) -> contextlib.AbstractContextManager[None]:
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
    """Lets a worker read the variables without the others. The chief's metrics are whole."""
    if engine is None or not engine.has_peers:
        return contextlib.nullcontext()
    return tf_private.read_across_replicas.hooked(lambda _, variable: _local_total(variable))


def _local_total(variable: Any) -> tf.Tensor:
    return tf.constant(sum(copy.numpy() for copy in variable.values), variable.dtype)
