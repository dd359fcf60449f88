"""Lets code use a strategy's variables as one replica, with no other replica beside it.

The replica's collectives do nothing, and its writes go to the first copy of a variable only. So a
step can be traced once, for all replicas.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas, link_copies


class SoloContext(tf.distribute.ReplicaContext):
    """Serves as the context of a replica that has the whole batch, whose collectives do nothing."""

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


@contextlib.contextmanager
def as_any_replica(replicas: Replicas) -> Iterator[None]:
    """Lets the partitioner use variables of its own, such as the seed of its random draws."""

    def linked(variable: tf.Variable, value: Any) -> Any:
        link_copies(variable)
        return value

    if not replicas.has_strategy:
        yield
        return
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
