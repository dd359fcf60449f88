"""Lets a step run as one replica of a strategy, with no other replica beside it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.hooks import calling_frames, hooked, without_autograph
from keras_xla_dist.core.replicas import link_copies
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.core.tracing import exchange, gradients, reductions, variables
from keras_xla_dist.core.tracing.lineage import Kind
from keras_xla_dist.core.tracing.session import Session

# Modules that scale a loss by the number of replicas on the user's behalf.
_LOSS_HELPERS = ("losses.loss", "nn_impl_distribute")


class SoloContext(tf.distribute.ReplicaContext):
    """The context of a replica that has the whole batch, so that collectives do nothing."""

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value

    def all_gather(self, value: Any, axis: Any, options: Any = None) -> Any:
        return value

    def _merge_call(self, merge_fn: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError(
            "`merge_call` cannot be used in a step that keras_xla_dist runs. Use "
            "`tf.distribute.get_replica_context().all_reduce` or `all_gather` instead."
        )


class RecordingContext(SoloContext):
    """The context of every replica at once: its collectives leave markers in the trace."""

    def __init__(self, session: Session) -> None:
        super().__init__(session.replicas.strategy, session.replicas.first_id)
        self._session = session

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        return (
            tf.constant(0) if self._session.setting.redundant else self._session.layout.replica_id
        )

    @without_autograph
    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        if isinstance(reduce_op, str):
            reduce_op = tf.distribute.ReduceOp(reduce_op.upper())
        is_mean = reduce_op == tf.distribute.ReduceOp.MEAN
        return tf.nest.map_structure(lambda part: self._reduce(part, is_mean), value)

    @without_autograph
    def all_gather(self, value: Any, axis: Any, options: Any = None) -> Any:
        session, axis = self._session, int(tf.get_static_value(axis))
        if session.setting.redundant:
            return value
        return tf.nest.map_structure(
            lambda part: exchange.all_gather(
                session, tf.convert_to_tensor(part), "all_gather", axis
            ),
            value,
        )

    def _reduce(self, value: Any, is_mean: bool) -> Any:
        session, lineage = self._session, self._session.lineage
        is_sparse = isinstance(value, tf.IndexedSlices)
        tensor = tf.convert_to_tensor(value.values if is_sparse else value)
        # What the trace has made global is already the one-device value.
        if session.is_like_one_device and lineage.kind(tensor) == Kind.GLOBAL:
            return value
        if is_sparse:
            (total,) = gradients.sum_gradients(session, [value], [None])
        else:
            (total,) = exchange.sum_or_multiply(session, [tensor], "all_reduce")
        if not is_mean:
            return total
        is_sparse = isinstance(total, tf.IndexedSlices)
        mean = (total.values if is_sparse else total) / exchange.busy_replicas(session, total.dtype)
        if not session.is_like_one_device:
            # Under `tf.distribute` an optimizer sums such a mean again, and users count on it.
            lineage.declare(mean, Kind.SAME)
        return tf.IndexedSlices(mean, total.indices, total.dense_shape) if is_sparse else mean


@contextlib.contextmanager
def recording(session: Session) -> Iterator[None]:
    """Enters the replica context of a trace."""

    def replica_count(original: Callable[..., int], strategy: Any) -> int:
        if session.setting.redundant:
            return 1
        module = next(
            name
            for frame in calling_frames()
            if not (name := frame.f_globals.get("__name__", "")).endswith("distribute_lib")
        )
        if not module.endswith(_LOSS_HELPERS):
            session.replica_count_was_read = True
        elif session.is_like_one_device and not session.is_in_scaled_loss:
            return 1
        return original(strategy)

    def prepare(variable: tf.Variable, value: Any) -> Any:
        link_copies(variable)
        return variables.aggregated(session, variable, value)

    def use(original: Any, variable: Any, *args: Any) -> Any:
        link_copies(variable)
        return original(variable, *args)

    with (
        local_writes(session.replicas.strategy, prepare, replica_count),
        hooked(tf_private.DistributedVariable, "_get_replica", use),
        hooked(tf_private.DistributedVariable, "handle", use),
        RecordingContext(session),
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
        hooked(strategy.extended, "_use_merge_call", lambda original: False),
        hooked(strategy.extended, "update", update),
        hooked(tf_private.DistributedVariable, "_update", write_copy),
        hooked(tf_private.AggregatingVariable, "_assign_func", write_central),
        hooked(tf_private.StrategyBase, "num_replicas_in_sync", replica_count),
    ):
        yield


def whole_value(session: Session, value: Any) -> Any:
    """Returns the one-device value of something that the step logs."""
    if not session.is_like_one_device or not isinstance(value, tf.Tensor):
        return value
    if session.lineage.has_rows(value) and value.shape.rank:
        return exchange.all_gather(session, value, "logs")
    return reductions.settle(session, value, "logs")
