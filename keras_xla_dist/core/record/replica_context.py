"""Provides the replica context that a step sees while it is recorded.

A step that is written for one device sees a single replica. In a step that is written for replicas,
`all_reduce`, `all_gather` and the replica's id become notes for the partitioner.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import WrittenFor
from keras_xla_dist.core.partition import gradient_sums, per_replica
from keras_xla_dist.core.partition.emitting import with_unknown_size
from keras_xla_dist.core.private.hooks import hooked, without_autograph
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.record import gradients
from keras_xla_dist.core.record.recorder import Recorder
from keras_xla_dist.core.replicas import link_copies
from keras_xla_dist.core.variables.solo import SoloContext, local_writes

# Stands for a strategy, and for its replica's context.
_ALONE = types.SimpleNamespace(num_replicas_in_sync=1)


class RecordingContext(SoloContext):
    """This context plays one device or, in a step written for replicas, all of them at once."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.replicas.strategy, recorder.replicas.first_id)
        self._recorder = recorder

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        if self._recorder.is_alone:
            return tf.constant(0)
        return self._recorder.note([0], per_replica.replica_id)[0]

    @without_autograph
    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        if isinstance(reduce_op, str):
            reduce_op = tf.distribute.ReduceOp(reduce_op.upper())
        if self._recorder.is_alone:
            return value
        is_mean = reduce_op == tf.distribute.ReduceOp.MEAN
        return tf.nest.map_structure(lambda part: self._reduce(part, is_mean), value)

    @without_autograph
    def all_gather(self, value: Any, axis: Any, options: Any = None) -> Any:
        if self._recorder.is_alone:
            return value
        axis = int(tf.get_static_value(axis))
        return tf.nest.map_structure(lambda part: self._gather(part, axis), value)

    def _reduce(self, value: Any, is_mean: bool) -> Any:
        recorder, rules = self._recorder, per_replica.AllReduce(is_mean)
        if isinstance(value, tf.IndexedSlices):
            if id(value) in recorder.summed_gradients:
                return value
            (total,) = gradients.summed(recorder, [value], [None], gradient_sums.Origin.ALL_REDUCE)
            if not is_mean:
                return total
            (values,) = recorder.note([gradients.values_of(total)], per_replica.divide_by_replicas)
            return gradients.with_values(total, values)

        @tf.custom_gradient
        def reduced(part: tf.Tensor) -> Any:
            (total,) = recorder.note([part], rules.forward)
            return total, lambda upstream: recorder.note([upstream], rules.backward)[0]

        return reduced(tf.convert_to_tensor(value))

    def _gather(self, value: Any, axis: int) -> tf.Tensor:
        recorder, value = self._recorder, tf.convert_to_tensor(value)
        axis %= value.shape.rank or 1
        rules = per_replica.AllGather(axis)

        @tf.custom_gradient
        def gathered(part: tf.Tensor) -> Any:
            def own_rows(upstream: Any) -> tf.Tensor:
                upstream = with_unknown_size(tf.convert_to_tensor(upstream), axis)
                return recorder.note([upstream, tf.shape(part)], rules.backward)[0]

            return recorder.note([with_unknown_size(part, axis)], rules.forward)[0], own_rows

        return gathered(value)


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Enters the replica context of a recording."""

    def replica_count(original: Callable[..., int], strategy: Any) -> int:
        if recorder.is_alone and not tf.executing_eagerly():  # New variables are made for all.
            return 1
        recorder.replica_count_was_read = True
        return original(strategy)

    def for_loss_helpers(look_up: Callable[[str], Any], name: str) -> Any:
        """Shows helpers like `tf.nn.compute_average_loss` one replica if the loss is global."""
        if recorder.loss_is_global and name in ("get_strategy", "get_replica_context"):
            return lambda: _ALONE
        return look_up(name)

    def aggregated(variable: tf.Variable, value: Any) -> Any:
        link_copies(variable)
        if (
            value is None
            or recorder.config.written_for is not WrittenFor.REPLICA
            or variable.aggregation == tf.VariableAggregation.NONE
            or isinstance(variable, tf_private.SyncOnReadVariable)
            or isinstance(value, tf.IndexedSlices)
        ):
            return value
        rule = functools.partial(per_replica.aggregate, variable.aggregation)
        return recorder.note([tf.convert_to_tensor(value, variable.dtype)], rule)[0]

    def use(original: Any, variable: Any, *args: Any) -> Any:
        link_copies(variable)
        return original(variable, *args)

    with (
        local_writes(recorder.replicas.strategy, aggregated, replica_count),
        tf_private.loss_helpers_library.hooked(for_loss_helpers),
        # A `tf.random.Generator` asks for the replica's id to vary its draws. The partitioner does
        # that for it.
        tf_private.generators_replica.hooked(lambda original: None),
        tf_private.replicas_copy.hooked(use),
        hooked(tf_private.DistributedVariable, "handle", use),
        RecordingContext(recorder),
    ):
        yield
