"""Tells the planner what room a model's steps have, and shards the optimizer to make more."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.comm import link
from keras_xla_dist.core.memory.planner import Room, Saving
from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.core.variables.sharded import ShardedVariable, block_width
from keras_xla_dist.errors import MemoryPlanWarning
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import optimizers_of
from keras_xla_dist.integration.state import accumulation, sharding

# What sharding is taken to multiply a step's time by. It is a last resort where it costs an
# exchange in each step, or needs all workers for a save.
_CHEAP, _LAST_RESORT = 1.03, 100
_SPARE = 0.1  # Of a device. An optimizer that would leave less is sharded while it is built.


def room_for(engine: Engine, may_shard: bool, limit: int | None = None) -> Room:
    """`limit` takes the place of the model's own."""
    replicas = engine.replicas
    may_shard &= replicas.count > 1 and replicas.mirrors_variables and engine.may_shard
    resident = bytes_of(engine.model.weights) + bytes_of(optimizer_state(engine))
    is_asked_for = bool(limit or engine.options.memory_limit)
    limit = limit or engine.memory_limit
    savings = list(_savings(engine).values()) if may_shard and limit else []
    return Room(resident, limit, is_asked_for, savings)


def save(engine: Engine, count: int, notices: Notices) -> None:
    """Makes the first `count` savings of the model's room. All workers must call it together."""
    accumulation.settle(engine)
    _shard(engine, list(_savings(engine))[count - 1], notices)
    sharding.arrange(engine)
    link.measure(engine.replicas, engine.options)


def build_optimizer(engine: Engine, notices: Notices) -> None:
    """Never makes state whole that a device could not hold."""
    limit = engine.memory_limit
    if limit is None or sharding.is_wanted(engine) or not sharding.is_possible(engine):
        return engine.build_optimizer()
    spare = min(_SPARE * limit, bytes_of(engine.model.trainable_weights))
    left, choose = limit - spare - bytes_of(engine.model.weights), sharding.chooser(engine, True)

    def initialize(original: Any, variable: keras.Variable, initializer: Any) -> None:
        nonlocal left
        left -= bytes_of([variable])
        make = functools.partial(sharding.initialize, engine, choose) if left < 0 else _as_usual
        make(original, variable, initializer)

    with keras_private.initialize.hooked(initialize):
        engine.build_optimizer()
    if sharding.sharded_state(engine.model):
        left += _saved(engine, with_accumulators=False)
        _shard(engine, left < 0, notices)
        sharding.arrange(engine)


def optimizer_state(engine: Engine) -> list[keras.Variable]:
    return [variable for one in optimizers_of(engine.model) for variable in one.variables]


def bytes_of(variables: Iterable[keras.Variable]) -> int:
    """Sharded state counts with its longest block."""
    total = 0
    for variable in variables:
        value = keras_private.variable_value.of(variable, None)
        shape = value.longest_block if isinstance(value, ShardedVariable) else variable.shape
        total += math.prod(shape) * tf.as_dtype(variable.dtype).size
    return total


def saved_by_sharding(engine: Engine, with_accumulators: bool = False) -> int:
    """Returns the bytes that a device would hold less than now."""
    return bytes_of(optimizer_state(engine)) - _whole(engine) + _saved(engine, with_accumulators)


def _whole(engine: Engine) -> int:
    return sum(math.prod(v.shape) * tf.as_dtype(v.dtype).size for v in optimizer_state(engine))


def _saved(engine: Engine, with_accumulators: bool) -> int:
    """Returns the bytes that a device would hold less than with no sharding."""
    choose, total = sharding.chooser(engine, with_accumulators), 0
    for variable in optimizer_state(engine):
        if isinstance(axis := choose(variable), int):
            size = variable.shape[axis]
            row = math.prod(variable.shape) // size * tf.as_dtype(variable.dtype).size
            total += row * (size - block_width(size, engine.replicas.count))
    return total


def _savings(engine: Engine) -> dict[bool, Saving]:
    """By whether they shard the accumulators too."""
    some, most = saved_by_sharding(engine), saved_by_sharding(engine, with_accumulators=True)
    found = {False: Saving(some, _LAST_RESORT if engine.has_peers else _CHEAP)} if some else {}
    return found | ({True: Saving(most, _LAST_RESORT**2)} if most > some else {})


def _shard(engine: Engine, with_accumulators: bool, notices: Notices) -> None:
    if engine.has_peers and not engine.options.shard:
        notices.warn(
            "The optimizer's state is sharded, since nothing else fits the memory. Every worker "
            "must now join a save, or a read of that state.",
            MemoryPlanWarning,
        )
    engine.shard_optimizer(with_accumulators)


def _as_usual(original: Any, variable: keras.Variable, initializer: Any) -> None:
    original(variable, initializer)
