"""Decides which optimizer variables are sharded, and makes them so."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST
from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.variables.sharded import ShardedVariable, block_width
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import layers_of, optimizers_of, strategy_of, takes_slices
from keras_xla_dist.integration.state import accumulation
from keras_xla_dist.options import Options

FEWEST_ELEMENTS = 4096
_MOST_IMBALANCE = 1.1  # The longest block over the mean, for an axis to be taken at once.
_UNIFORM = keras.initializers.Zeros, keras.initializers.Ones, keras.initializers.Constant


def check_strategy(model: keras.Model, options: Options | None) -> None:
    strategy = strategy_of(model)
    if options is None or not options.shard or strategy is None:
        return
    is_remote = isinstance(strategy, tf.distribute.ParameterServerStrategy)
    if is_remote or not (
        strategy.num_replicas_in_sync == 1 or Replicas.of(strategy).mirrors_variables
    ):
        raise ValueError(
            f"The optimizer cannot be sharded under `{type(strategy).__name__}`, whose replicas "
            "hold no variables of their own. Use `MirroredStrategy` or "
            "`MultiWorkerMirroredStrategy`, or `Options(shard=None)`."
        )


def chooser(
    engine: Engine, with_accumulators: bool = False
) -> Callable[[keras.Variable], int | str]:
    """Returns what gives the axis to shard a variable along, or why each replica keeps it whole."""
    choose = functools.cache(functools.partial(_axis_or_reason, engine))
    defers = accumulation.can_defer(engine) and not with_accumulators
    return lambda variable: (
        "whole accumulators are exchanged only once for each update"
        if defers and accumulation.is_accumulator(variable)
        else choose(tuple(variable.shape), variable.dtype)
    )


def _axis_or_reason(engine: Engine, shape: tuple[int, ...], dtype: str) -> int | str:
    count = engine.replicas.count
    if math.prod(shape) < FEWEST_ELEMENTS:
        return "they are small"
    if not tf.as_dtype(dtype).is_floating:
        return "they hold no floats"
    if shape in _sparse_tables(engine):
        return (
            "their table's sparse gradient moves far fewer bytes than its update would. "
            '`Options(sparse="dense")` shards them too'
        )
    spans = {axis: block_width(size, count) * count / size for axis, size in enumerate(shape)}
    usable = [a for a in spans if block_width(shape[a], count) * (count - 1) < shape[a]]
    best = min(usable, key=lambda axis: max(spans[axis], _MOST_IMBALANCE), default=None)
    return "no axis is long enough for all replicas" if best is None else best


def is_wanted(engine: Engine) -> bool:
    return bool(engine.options.shard and strategy_of(engine.model)) and engine.replicas.count > 1


def is_possible(engine: Engine) -> bool:
    """Whether a lack of memory could lead to sharding."""
    replicas = engine.replicas
    is_limited = engine.memory_limit is not None and engine.may_shard
    return is_limited and replicas.count > 1 and replicas.mirrors_variables


def arrange(engine: Engine) -> None:
    """Brings the optimizers' variables, made or yet to be made, to where the options want them."""
    wanted, choose = is_wanted(engine), chooser(engine)
    for outer in optimizers_of(engine.model):
        for optimizer in (outer, *optimizers_of(outer)):
            if wanted:  # On the object, since users may build it at any time.
                vars(optimizer)["add_variable"] = functools.partial(_add, engine, choose, optimizer)
            elif isinstance(vars(optimizer).get("add_variable"), functools.partial):
                del vars(optimizer)["add_variable"]
        for variable in outer.variables:
            old = keras_private.variable_value.of(variable)
            axis = choose(variable) if wanted else ""
            if isinstance(axis, int) and not isinstance(old, ShardedVariable):
                _shard(engine, variable, axis, keras.initializers.Zeros()).assign(old.numpy())
                engine.forget_traces()
            elif isinstance(axis, str) and isinstance(old, ShardedVariable):
                whole = old.numpy()
                with engine.replicas.scope():
                    keras_private.initialize.of(variable)(lambda *_, whole=whole, **__: whole)
                engine.forget_traces()


def sharded_state(model: keras.Model) -> list[ShardedVariable]:
    values = (keras_private.variable_value.of(v) for o in optimizers_of(model) for v in o.variables)
    return [value for value in values if isinstance(value, ShardedVariable)]


@contextlib.contextmanager
def readable_alone(engine: Engine, keeps: bool = True) -> Iterator[None]:
    """All workers enter this together, so that those which pass `keeps` can save by themselves."""
    with contextlib.ExitStack() as stack:
        for variable in sharded_state(engine.model) if engine.has_peers else ():
            stack.enter_context(variable.readable_alone(keeps))
        yield


def updatable(engine: Engine) -> contextlib.AbstractContextManager[None]:
    """Lets `SwapEMAWeights` and its kin pass a sharded variable to the strategy's `update`."""

    def update(
        original: Any, var: Any, fn: Any, args: Any = (), kwargs: Any = None, **more: Any
    ) -> Any:
        if isinstance(var, ShardedVariable):
            return fn(var, *args, **(kwargs or {}))
        return original(var, fn, args, kwargs, **more)

    if not is_wanted(engine) and not is_possible(engine):
        return contextlib.nullcontext()
    return hooked(engine.replicas.strategy.extended, "update", update)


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
    engine: Engine,
    choose: Callable[[keras.Variable], int | str],
    optimizer: keras.Optimizer,
    *args: Any,
    **kwargs: Any,
) -> keras.Variable:
    with keras_private.initialize.hooked(functools.partial(initialize, engine, choose)):
        return type(optimizer).add_variable(optimizer, *args, **kwargs)


def initialize(
    engine: Engine,
    choose: Callable[[keras.Variable], int | str],
    original: Any,
    variable: keras.Variable,
    initializer: Any,
) -> None:
    """A hook that gives an optimizer's new variable its first value, and never a whole one."""
    is_alive = engine.model is not None
    axis = choose(variable) if is_alive else ""
    if isinstance(axis, str):
        original(variable, initializer)
    elif type(initializer) in _UNIFORM and not tf.rank(getattr(initializer, "value", 0)):
        _shard(engine, variable, axis, initializer)
    else:
        with tf.device(HOST):
            whole = initializer(tuple(variable.shape), dtype=variable.dtype)
        _shard(engine, variable, axis, keras.initializers.Zeros()).assign(whole)


def _shard(engine: Engine, variable: keras.Variable, axis: int, uniform: Any) -> ShardedVariable:
    spec = tf.TensorSpec(variable.shape, variable.dtype, variable.path)
    fill = functools.partial(uniform, dtype=variable.dtype)
    sharded = ShardedVariable(engine.replicas, engine.team, spec, axis, fill)
    keras_private.variable_value.set(variable, sharded)
    return sharded
