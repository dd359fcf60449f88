"""Keeps the worker processes of a job in step, outside the steps themselves."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from keras_xla_dist.core.running.transport import Transport
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.training import agreement, seeds
from keras_xla_dist.training.optimizers import optimizers_of

if TYPE_CHECKING:
    from keras_xla_dist.training.engine import Engine


@contextlib.contextmanager
def meeting(engine: "Engine") -> Iterator[None]:
    """Checks that the workers run the same job, and has them leave together."""
    is_single_batch = engine.activity == "batch"
    if not is_single_batch or not engine.has_met_workers:
        agreement.require_same_setup(engine)
        engine.has_met_workers = engine.must_align_workers = engine.must_compare_workers = True
    with engine.team.watching():
        yield
    if not is_single_batch:
        engine.team.any([False], "end")  # So that the chief's files exist when any worker goes on.


def align_variables(engine: "Engine") -> None:
    """Gives every worker the chief's weights, optimizer state and seeds."""
    model, replicas = engine.model, engine.replicas
    variables = [
        *model.weights,
        *(variable for optimizer in optimizers_of(model) for variable in optimizer.variables),
        *(g.state for g in (engine.step_generator, *seeds.generators_of(model))),
    ]
    mirrored = [v.value for v in variables if isinstance(v.value, tf_private.DistributedVariable)]
    checksums = [zlib.crc32(variable.values[0].numpy().tobytes()) for variable in mirrored]
    everyones = engine.team.gather_json(checksums, "checksums")
    engine.team.require_same({"numbers of variables": len(checksums)})
    transport = Transport(replicas, engine.options)
    for variable, sums in zip(mirrored, zip(*everyones, strict=True), strict=True):
        if len(set(sums)) == 1:
            continue
        # The chief's first replica adds its value, and all the others add zero.
        wire = tf.float64 if variable.dtype == tf.float64 else tf.float32
        value = tf.cast(variable.values[0], wire if variable.dtype.is_floating else tf.int64)
        parts = [tf.zeros_like(value)] * len(replicas.devices)
        if engine.team.is_chief:
            parts[0] = value
        for copy, total in zip(variable.values, transport.sum(parts), strict=True):
            copy.assign(tf.cast(total, variable.dtype))


def read_metric(engine: "Engine", original: Callable[[Any], Any], variable: Any) -> Any:
    """Sums a metric's copies on the host: quicker than a collective, and within the timeout."""
    is_ours = variable.distribute_strategy is engine.replicas.strategy and tf.executing_eagerly()
    if not is_ours or variable.aggregation != tf.VariableAggregation.SUM:
        return original(variable)
    total = local_metric(original, variable)
    if engine.replicas.worker_count == 1:
        return total
    return tf.add_n([part for (part,) in engine.team.gather_tensors([total], "metric")])


def local_metric(original: Callable[[Any], Any], variable: Any) -> tf.Tensor:
    """Sums this worker's copies. The chief's hold the whole of a metric's state."""
    return tf.constant(sum(copy.numpy() for copy in variable.values), variable.dtype)
