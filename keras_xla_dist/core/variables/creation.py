"""Creates variables that are sharded from the start, and lets them stand in for a strategy's own.

Inside `sharding_scope`, each large variable's initial value is drawn on the host, and each device
gets only its own block.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST, in_own_thread
from keras_xla_dist.core.comm.team import Team
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.variables import blocks
from keras_xla_dist.core.variables.sharded import ShardedVariable

_makes_whole = contextvars.ContextVar("makes_whole", default=False)
_replacements = 0
# What a variable that is not a metric's, and that all replicas write alike, is made with.
_PLAIN = {
    "aggregation": tf.VariableAggregation.NONE,
    "synchronization": tf.VariableSynchronization.AUTO,
    "constraint": None,
    "shape": None,
}


def require_own_variables(strategy: tf.distribute.Strategy) -> None:
    """Raises unless each replica of the strategy holds variables of its own, as sharding needs."""
    is_remote = isinstance(strategy, tf.distribute.ParameterServerStrategy)
    if is_remote or not (
        strategy.num_replicas_in_sync == 1 or Replicas.of(strategy).mirrors_variables
    ):
        raise ValueError(
            f"Variables cannot be sharded under `{type(strategy).__name__}`, which keeps "
            "no variables on its replicas. Use `MirroredStrategy` or "
            "`MultiWorkerMirroredStrategy`, or train without sharding."
        )


@contextlib.contextmanager
def sharding_scope(replicas: Replicas, timeout: float) -> Iterator[None]:
    """Enters the strategy's scope, and shards each large variable as soon as it is created."""
    if replicas.count == 1:
        with replicas.scope():
            yield
        return
    admit_to(replicas.strategy)
    team = Team(replicas.worker_count, replicas.worker_index, timeout)
    is_inside = tf.distribute.get_strategy() is replicas.strategy  # Perhaps as a replica.
    with (
        contextlib.nullcontext() if is_inside else replicas.scope(),
        tf.variable_creator_scope(functools.partial(_create, replicas, team)),
    ):
        yield


@contextlib.contextmanager
def whole() -> Iterator[None]:
    """Keeps the variables that are created inside this context from being sharded."""
    token = _makes_whole.set(True)
    try:
        yield
    finally:
        _makes_whole.reset(token)


def admit_to(strategy: tf.distribute.Strategy) -> None:
    """Patches one strategy, so that it accepts the sharded variables that Keras passes to it."""
    extended, stock = strategy.extended, type(strategy.extended)

    def update(var: Any, fn: Any, args: Any = (), kwargs: Any = None, group: bool = True) -> Any:
        if isinstance(var, ShardedVariable):
            return fn(var, *args, **(kwargs or {}))
        return stock.update(extended, var, fn, args, kwargs, group)

    def colocate_vars_with(variable: Any) -> contextlib.AbstractContextManager[Any]:
        if isinstance(variable, ShardedVariable):
            return contextlib.nullcontext()
        return stock.colocate_vars_with(extended, variable)

    vars(extended).setdefault("update", update)
    vars(extended).setdefault("colocate_vars_with", colocate_vars_with)


def retire(variable: Any) -> None:
    """Empties a weight that another has replaced, so that no old graph trains it in silence."""
    global _replacements
    _replacements += 1
    release(variable)


def release(variable: Any) -> None:
    """Frees the memory of a variable that is not used again, although a graph may refer to it."""
    for copy in variable.values:
        with tf.device(copy.device):
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=tf.zeros([0], copy.dtype))


def replacements() -> int:
    """Returns a count of replaced weights. When it grows, any model's traces may be out of date."""
    return _replacements


def _create(replicas: Replicas, team: Team, create: Callable[..., Any], **arguments: Any) -> Any:
    is_plain = all(arguments.get(name) in (None, usual) for name, usual in _PLAIN.items())
    if _makes_whole.get() or not is_plain or not tf.executing_eagerly():
        return create(**arguments)
    value, name = arguments["initial_value"], arguments.get("name") or "Variable"
    with tf.device(HOST):
        value = tf.convert_to_tensor(value() if callable(value) else value, arguments.get("dtype"))
    axis = blocks.axis_or_reason(value.shape, value.dtype, replicas.count, with_weights=True)
    if isinstance(axis, str):
        return create(**arguments | {"initial_value": value})
    path = "/".join(filter(None, (tf.get_current_name_scope(), name)))
    spec, trainable = tf.TensorSpec(value.shape, value.dtype, path), arguments.get("trainable")
    variable = ShardedVariable(replicas, team, spec, axis, value, trainable is not False)
    if team.size > 1:  # As the strategy would, all start from the chief's draw.
        in_own_thread(variable.align)
    return variable
