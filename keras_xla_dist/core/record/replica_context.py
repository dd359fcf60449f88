"""Lets a step run as one replica of a strategy, with no other replica beside it."""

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
from keras_xla_dist.core.replicas import Replicas, link_copies

# Stands for a strategy, and for its replica's context.
_ALONE = types.SimpleNamespace(num_replicas_in_sync=1)


class SoloContext(tf.distribute.ReplicaContext):
    """The context of a replica that has the whole batch, so that collectives do nothing."""

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value

    def all_gather(self, value: Any, axis: Any, options: Any = None) -> Any:
        return value

    @tf_private.merge_call.overriding
    def _refuse_merge_call(self, merge_fn: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError(
            "`merge_call` cannot be used in a step that keras_xla_dist runs. Use "
            "`tf.distribute.get_replica_context().all_reduce` or `all_gather` instead."
        )


class RecordingContext(SoloContext):
    """The context of one device or, for a step that asks, of every replica at once."""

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
        """`tf.nn.compute_average_loss` and its kin divide by the replicas that they can see."""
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
        # A `tf.random.Generator` asks so as to vary its draws, which the partitioner does for it.
        tf_private.generators_replica.hooked(lambda original: tf.constant(0)),
        tf_private.replicas_copy.hooked(use),
        hooked(tf_private.DistributedVariable, "handle", use),
        RecordingContext(recorder),
    ):
        yield


@contextlib.contextmanager
def as_any_replica(replicas: Replicas) -> Iterator[None]:
    """Lets the partitioner use variables of its own, such as the state of its random draws."""

    def linked(variable: tf.Variable, value: Any) -> Any:
        link_copies(variable)
        return value

    with (
        local_writes(replicas.strategy, linked, lambda original, strategy: original(strategy)),
        SoloContext(replicas.strategy, replicas.first_id),
    ):
        yield


@contextlib.contextmanager
def local_writes(
    strategy: tf.distribute.Strategy,
    prepare: Callable[[tf.Variable, Any], Any],
    replica_count: Callable[..., int],
) -> Iterator[None]:
    """Sends writes to the first replica's copy of a variable, after `prepare(variable, value)`."""

    def update(
        original: Any, var: Any, fn: Any, args: Any = (), kwargs: Any = None, **_: Any
    ) -> Any:
        if isinstance(var, tf_private.DistributedVariable):
            prepare(var, None)
            var = var.values[0]
        return fn(var, *args, **(kwargs or {}))

    def write_copy(original: Any, variable: Any, update_fn: Any, value: Any, **kwargs: Any) -> Any:
        return update_fn(variable.values[0], prepare(variable, value), **kwargs)

    def write_central(original: Any, variable: Any, *args: Any, f: Any, **kwargs: Any) -> Any:
        if "value" in kwargs:
            args = (kwargs.pop("value"), *args)
        return f(variable.get(), prepare(variable, args[0]), *args[1:], **kwargs)

    with (
        tf_private.uses_merge_call.hooked(lambda original: False, strategy.extended),
        hooked(strategy.extended, "update", update),
        tf_private.write_copies.hooked(write_copy),
        tf_private.write_central.hooked(write_central),
        # One function for all callers, so that an inner count replaces an outer one.
        hooked(tf_private.StrategyBase, "num_replicas_in_sync", lambda *a: replica_count(*a)),
    ):
        yield
