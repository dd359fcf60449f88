"""Tells the memory planner how much device memory a step has, and shards variables to free more.

A `Room` holds the memory limit, the bytes that weights and optimizer state take, and what each
further level of sharding would save: first the optimizer's state (ZeRO), then its gradient
accumulators, and last the weights (FSDP).
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_xla_dist.core.comm import link
from keras_xla_dist.core.memory.planner import Room, Saving
from keras_xla_dist.core.passes.units import unit_size
from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.core.variables.blocks import block_width
from keras_xla_dist.errors import MemoryPlanWarning
from keras_xla_dist.integration.engine import Engine, Sharding
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import bytes_of, optimizer_state, resident_bytes
from keras_xla_dist.integration.state import accumulation, sharding

# The factors by which sharding is assumed to slow a step. Sharding is a last resort where it costs
# an exchange in each step, or needs all workers for a save.
_CHEAP, _LAST_RESORT = 1.03, 100
# The share of a device to keep free. An optimizer that would leave less is sharded as it is built.
_SPARE = 0.1
# Groups of gathered weights: the one in use, the next, and the first one's gradients.
_UNITS_AT_A_TIME = 3


class Held(NamedTuple):
    """Counts the bytes that each device holds, by kind of tensor."""

    weights: int
    gradients: int
    optimizer: int


def room_for(engine: Engine, may_shard: bool, limit: int | None = None) -> Room:
    """Returns the memory that the model's steps may use. `limit` overrides the model's own."""
    resident = resident_bytes(engine.model)
    is_asked_for = bool(limit or engine.options.memory_limit)
    limit = limit or engine.memory_limit
    if not may_shard or not limit:
        return Room(resident, limit, is_asked_for)
    if sharding.is_possible(engine):
        return Room(resident, limit, is_asked_for, [*savings(engine).values()])
    reason = engine.why_not_sharded or (
        "there is only one replica"
        if engine.replicas.count == 1
        else "this strategy's replicas hold no variables of their own"
    )
    is_worth_saying = engine.sharding < Sharding.WEIGHTS and resident > _SPARE * limit
    obstacles = [f"Sharding cannot be used, because {reason}."] if is_worth_saying else []
    return Room(resident, limit, is_asked_for, [], obstacles)


def level_for(engine: Engine, count: int) -> Sharding:
    """Returns the level of sharding that gives the first `count` entries of `savings`."""
    return list(savings(engine))[count - 1]


def save(engine: Engine, level: Sharding, notices: Notices) -> None:
    """Shards the variables further. All workers must call it together."""
    accumulation.settle(engine)
    _shard(engine, level, notices)
    link.measure(engine.replicas, engine.options)


def give_back(engine: Engine) -> None:
    """Undoes the sharding that `build_optimizer` did for a memory limit that was then refused."""
    held = held_at(engine, Sharding.NONE)
    is_possible = held.weights + held.optimizer <= (1 - _SPARE) * (engine.device_memory or math.inf)
    if engine.is_sharded_on_trial and is_possible:
        engine.is_sharded_on_trial = False
        engine.shard(Sharding.NONE)
        sharding.arrange(engine)


def build_optimizer(engine: Engine, notices: Notices) -> None:
    """Builds the optimizer, and creates its state sharded if a device could not hold it whole."""
    limit = engine.memory_limit
    if limit is None or sharding.is_wanted(engine) or not sharding.is_possible(engine):
        return engine.build_optimizer()
    spare = min(_SPARE * limit, bytes_of(engine.model.trainable_weights))
    left = room = limit - spare - bytes_of(engine.model.weights)
    choose = sharding.chooser(engine, Sharding.ACCUMULATORS)

    def initialize(original: Any, variable: keras.Variable, initializer: Any) -> None:
        nonlocal left
        left -= bytes_of([variable])
        sharding.initialize(engine, choose if left < 0 else _whole, original, variable, initializer)

    with keras_private.initialize.hooked(initialize):
        engine.build_optimizer()
    if sharding.sharded_state(engine.model):
        is_enough = held_at(engine, Sharding.OPTIMIZER).optimizer <= room
        _shard(engine, Sharding.OPTIMIZER if is_enough else Sharding.ACCUMULATORS, notices)
        engine.is_sharded_on_trial = True


def held_at(engine: Engine, level: Sharding) -> Held:
    """Returns what a device would hold at a level of sharding. Gradients count as dense."""
    choose, model = sharding.chooser(engine, level), engine.model

    def total(variables: Iterable[keras.Variable], are_sharded: bool) -> int:
        found = 0
        for variable in variables:
            shape = list(variable.shape)
            if are_sharded and isinstance(axis := choose(variable), int):
                shape[axis] = block_width(shape[axis], engine.replicas.count)
            found += math.prod(shape) * tf.as_dtype(variable.dtype).size
        return found

    of_weights = level is Sharding.WEIGHTS
    return Held(
        total(model.weights, of_weights),
        total(model.trainable_weights, of_weights),
        total(optimizer_state(model), bool(level)),
    )


def savings(engine: Engine) -> dict[Sharding, Saving]:
    """Returns the further levels of sharding that would each free more than the one before."""
    now, found, most = held_at(engine, engine.sharding), {}, 0
    costs = {
        Sharding.OPTIMIZER: _LAST_RESORT if engine.has_peers else _CHEAP,
        Sharding.ACCUMULATORS: _LAST_RESORT**2,
        Sharding.WEIGHTS: _LAST_RESORT**3,
    }
    for level in (level for level in costs if level > engine.sharding):
        saved = sum(now) - sum(held_at(engine, level))
        saved -= _gathered_bytes(engine) if level is Sharding.WEIGHTS else 0
        if saved > most:
            found[level], most = Saving(saved, costs[level], level < Sharding.WEIGHTS), saved
    return found


def _gathered_bytes(engine: Engine) -> int:
    """Estimates the bytes that are all-gathered at a time, before a sharded step is traced."""
    sizes = [bytes_of([weight]) for weight in engine.model.weights]
    unit = max([min(unit_size(sum(sizes), engine.options.bucket_bytes), sum(sizes)), *sizes])
    return _UNITS_AT_A_TIME * unit


def _shard(engine: Engine, level: Sharding, notices: Notices) -> None:
    joins = " Every worker must now join a save, or a read of them." if engine.has_peers else ""
    if level is Sharding.WEIGHTS:
        notices.warn(
            "The weights are sharded, since nothing else fits the memory. A `tf.function` of your "
            f"own can no longer use them.{joins}",
            MemoryPlanWarning,
        )
    elif engine.has_peers and not engine.sharding:
        notices.warn(
            f"The optimizer's variables are sharded, since nothing else fits the memory.{joins}",
            MemoryPlanWarning,
        )
    engine.shard(level)
    sharding.arrange(engine)


def _whole(variable: keras.Variable) -> str:
    return "there is room"
