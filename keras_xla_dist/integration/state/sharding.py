"""Decides which of a model's variables are sharded across the replicas, and converts them.

Each replica holds one block of a sharded variable. Depending on the level, this applies to the
optimizer's state (ZeRO) or to the weights too (FSDP). The Keras variable stays the same object, and
only the TensorFlow variable inside it is replaced.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST
from keras_xla_dist.core.partition.values import CannotShard
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.variables import blocks, creation
from keras_xla_dist.core.variables.sharded import ShardedVariable
from keras_xla_dist.integration.changes import made_alone
from keras_xla_dist.integration.engine import Engine, Sharding
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import (
    layers_of,
    optimizer_state,
    optimizers_of,
    strategy_of,
    takes_slices,
    trained_state,
)
from keras_xla_dist.integration.state import accumulation
from keras_xla_dist.options import Options

# Gives the axis to shard a variable along, or why each replica keeps it whole.
Choose = Callable[[keras.Variable], int | str]
_UNIFORM = keras.initializers.Zeros, keras.initializers.Ones, keras.initializers.Constant


def check_strategy(model: keras.Model, options: Options | None) -> None:
    """Raises if `options` ask for sharding under a strategy that cannot shard."""
    if options and options.shard and (strategy := strategy_of(model)):
        creation.require_own_variables(strategy)


def chooser(engine: Engine, level: Sharding) -> Choose:
    """Returns the function that picks the axis along which to shard a variable at `level`."""
    with_weights = level is Sharding.WEIGHTS
    defers = level < Sharding.ACCUMULATORS and accumulation.can_defer(engine)
    tables = functools.cache(lambda: set() if with_weights else _sparse_tables(engine))

    def choose(variable: keras.Variable) -> int | str:
        shape, dtype = tuple(variable.shape), tf.as_dtype(variable.dtype)
        if defers and accumulation.is_accumulator(variable):
            return "whole accumulators are exchanged only once for each update"
        if id(variable) in engine.kept_whole or variable.aggregation != "none":
            return "each replica uses them in a way of its own"
        axis = blocks.axis_or_reason(shape, dtype, engine.replicas.count, with_weights)
        if isinstance(axis, int) and shape in tables():
            return (
                "their table's sparse gradient moves far fewer bytes than its update would. "
                '`Options(shard="weights")` splits the table too'
            )
        return axis

    return choose


def is_wanted(engine: Engine) -> bool:
    """Returns whether the engine has a level of sharding, and several replicas to shard across."""
    return bool(engine.sharding and strategy_of(engine.model)) and engine.replicas.count > 1


def shards_weights(engine: Engine) -> bool:
    return engine.sharding is Sharding.WEIGHTS and is_wanted(engine)


def is_possible(engine: Engine) -> bool:
    """Returns whether the variables may be sharded automatically when memory is short."""
    replicas = engine.replicas
    return engine.may_shard and replicas.count > 1 and replicas.mirrors_variables


def arrange(engine: Engine) -> None:
    """Shards or unshards the model's variables, present and future, to match the engine's level."""
    model = engine.model
    foreign = (weight for weight in model.weights if id(weight) not in engine.sharded_here)
    if engine.sharding < Sharding.WEIGHTS and any(map(is_sharded, foreign)):
        engine.note_sharded_weights()
    wanted, choose = is_wanted(engine), chooser(engine, engine.sharding)
    if wanted:
        creation.admit_to(engine.replicas.strategy)
    for weight in model.weights:
        if _move(engine, weight, choose(weight) if shards_weights(engine) else "", is_weight=True):
            engine.sharded_here.add(id(weight))
            if getattr(model, "generate_function", None) is not None:
                model.generate_function = None
    for outer in optimizers_of(model):
        for optimizer in (outer, *optimizers_of(outer)):
            if wanted:  # Patch the instance, since users may build it at any time.
                vars(optimizer)["add_variable"] = functools.partial(_add, engine, choose, optimizer)
            elif isinstance(vars(optimizer).get("add_variable"), functools.partial):
                del vars(optimizer)["add_variable"]
        for variable in outer.variables:
            _move(engine, variable, choose(variable) if wanted else "", is_weight=False)


def refresh(engine: Engine) -> None:
    """Updates the sharding before a call.

    Optimizers or weights may have been added, or another model may have sharded some of the
    weights.
    """
    if engine.sharding or engine.has_stale_traces:
        arrange(engine)


def recover(view: Engine, error: CannotShard, engine: Engine) -> None:
    """Shards less after a step has refused a sharded variable, or re-raises `error`.

    A non-trainable weight is kept whole, and sharding that the user did not ask for is given up.
    `view` is the engine that traced the step: `engine` itself, or its copy from `pretending`.
    """
    state = engine.model.non_trainable_weights
    kept = {id(one) for one in state if keras_private.variable_value.of(one) is error.variable}
    if kept:  # Such as an RNN's state, or a queue.
        engine.kept_whole |= kept
    elif view.shards_unasked:
        engine.give_up_sharding(error.reason, undoes=view is engine)
    else:
        raise error
    if view is engine:
        arrange(engine)


@contextlib.contextmanager
def pretending(engine: Engine, level: Sharding) -> Iterator[Engine]:
    """Yields an engine that can trace and plan steps at `level`, but cannot run them.

    The model's variables stay as they are. Their stand-ins borrow their memory.
    """
    if level <= engine.sharding:
        yield engine
        return
    view, model = engine.at(level), engine.model
    creation.admit_to(engine.replicas.strategy)
    state = optimizer_state(model)
    choose, variables, values = chooser(view, level), [], []
    for variable in (*(model.weights if level is Sharding.WEIGHTS else ()), *state):
        old, axis = keras_private.variable_value.of(variable), choose(variable)
        if _must_move(old, axis):
            borrowed = functools.partial(_borrowed, iter(old.values))
            first = tf.zeros(old.shape, old.dtype) if isinstance(axis, str) else borrowed
            with made_alone(engine.replicas.strategy):
                values.append(_in_place_of(engine, old, axis, first))
            variables.append(variable)
    try:
        with standing_in(variables, values):
            yield view
    finally:
        for value in values:  # XLA could not update a variable in place while it is borrowed.
            creation.release(value)


def _borrowed(copies: Iterator[tf.Variable], shape: list[int]) -> tf.Tensor:
    """Returns a tensor of `shape` that shares the memory of the next copy, if that is enough."""
    flat, count = tf.reshape(next(copies).value(), [-1]), math.prod(shape)
    return (
        tf.reshape(flat[:count], shape) if flat.shape[0] >= count else tf.zeros(shape, flat.dtype)
    )


def at_birth(engine: Engine) -> contextlib.AbstractContextManager[None]:
    """Returns a context for a trace, in which an unbuilt model creates its weights sharded."""
    if not shards_weights(engine):
        return contextlib.nullcontext()
    return creation.sharding_scope(engine.replicas, engine.options.timeout)


def is_sharded(variable: keras.Variable) -> bool:
    return isinstance(keras_private.variable_value.of(variable), ShardedVariable)


def sharded_state(model: keras.Model) -> list[ShardedVariable]:
    """Returns the weights and the optimizer variables that are sharded."""
    return [keras_private.variable_value.of(v) for v in trained_state(model) if is_sharded(v)]


@contextlib.contextmanager
def standing_in(variables: list[keras.Variable], values: list[Any]) -> Iterator[None]:
    """Makes Keras use `values` in place of the variables' own, for a `with` block."""
    own = list(map(keras_private.variable_value.of, variables))
    for variable, value in zip(variables, values, strict=True):
        keras_private.variable_value.set(variable, value)
    try:
        yield
    finally:
        for variable, value in zip(variables, own, strict=True):
            keras_private.variable_value.set(variable, value)


def _move(engine: Engine, variable: keras.Variable, axis: int | str, is_weight: bool) -> bool:
    """Shards a variable or makes it whole, and returns whether that changed anything."""
    old = keras_private.variable_value.of(variable)
    if not _must_move(old, axis):
        return False
    with tf.device(HOST):
        whole = tf.constant(old.numpy())
    keras_private.variable_value.set(variable, _in_place_of(engine, old, axis, whole))
    if is_weight:
        creation.retire(old)
    engine.forget_traces()
    return True


def _must_move(value: Any, axis: int | str) -> bool:
    if isinstance(value, ShardedVariable):
        return axis != value.axis
    return isinstance(axis, int) and isinstance(value, tf_private.DistributedVariable)


def _in_place_of(engine: Engine, old: Any, axis: int | str, first: Any) -> Any:
    """Makes a variable like `old`, which is sharded along `axis` or, given a reason, whole."""
    name = old.name.removesuffix(":0")
    if isinstance(axis, int):
        spec = tf.TensorSpec(old.shape, old.dtype, name)
        new = known = ShardedVariable(
            engine.replicas, engine.team, spec, axis, first, old.trainable
        )
    else:
        with engine.replicas.scope(), creation.whole():
            new = tf.Variable(first, old.trainable, name=name)
        known = new.values[0]
    # An optimizer finds a weight's state by this id.
    tf_private.variable_id.set(known, tf_private.variable_id.of(old))
    return new


def _sparse_tables(engine: Engine) -> set[tuple[int, ...]]:
    """Returns the shapes of the tables for which gathering the update would be most of a step."""
    route, model = engine.options.sparse, engine.model
    shapes = [
        (layer.input_dim, layer.output_dim)
        for layer in layers_of(model)
        if isinstance(layer, keras.layers.Embedding) and not getattr(layer, "tie_weights", False)
    ]
    if any(map(takes_slices, optimizers_of(model))):
        return set(shapes)
    if route != "auto" or not shapes:
        return set(shapes if route == "gather" else ())
    sizes = [(tuple(weight.shape), math.prod(weight.shape)) for weight in model.weights]
    rest = sum(size for shape, size in sizes if shape not in shapes)
    return {shape for shape in shapes if math.prod(shape) > rest}


def _add(
    engine: Engine, choose: Choose, optimizer: keras.Optimizer, *args: Any, **kwargs: Any
) -> keras.Variable:
    with keras_private.initialize.hooked(functools.partial(initialize, engine, choose)):
        return type(optimizer).add_variable(optimizer, *args, **kwargs)


def initialize(
    engine: Engine, choose: Choose, original: Any, variable: keras.Variable, initializer: Any
) -> None:
    """Initialises an optimizer's new variable, directly in blocks if `choose` shards it."""
    is_alive = engine.model is not None
    axis = choose(variable) if is_alive else ""
    if isinstance(axis, str):
        original(variable, initializer)
    elif type(initializer) in _UNIFORM and not tf.rank(getattr(initializer, "value", 0)):
        fill = functools.partial(initializer, dtype=variable.dtype)
        _shard(engine, variable, axis, fill)
    else:
        with tf.device(HOST):
            whole = tf.convert_to_tensor(initializer(tuple(variable.shape), dtype=variable.dtype))
        _shard(engine, variable, axis, whole)


def _shard(engine: Engine, variable: keras.Variable, axis: int, first: Any) -> None:
    spec = tf.TensorSpec(variable.shape, variable.dtype, variable.path)
    sharded = ShardedVariable(engine.replicas, engine.team, spec, axis, first)
    keras_private.variable_value.set(variable, sharded)
