"""Finds the parts of a Keras model: its strategy, layers, seed generators and optimizers.

It also counts the bytes that their variables take on each device.
"""

import math
from collections.abc import Iterable

import keras
import tensorflow as tf

from keras_xla_dist.core.variables.sharded import ShardedVariable
from keras_xla_dist.integration.keras_private import keras_private

LossScaleOptimizer = keras.optimizers.LossScaleOptimizer
_UPDATING = "update_step", "apply", "apply_gradients"


def trainer_class() -> type:
    """Returns the base class of `keras.Model` that defines `fit` and the other loops."""
    return next(base for base in keras.Model.__mro__ if "fit" in vars(base))


def strategy_of(model: keras.Model) -> tf.distribute.Strategy | None:
    return vars(model).get(keras_private.model_strategy.name)


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """Returns the model, and then its layers at every depth."""
    return keras_private.flatten_layers.of(model)()


def generators_of(model: keras.Model) -> list[keras.random.SeedGenerator]:
    return [g for layer in layers_of(model) for g in keras_private.seed_generators.of(layer)]


def optimizers_of(model: keras.Model | keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers that a model or a wrapper holds, alone or in lists and dicts."""
    found = {}
    for value in list(vars(model).values()):
        members = value.values() if isinstance(value, dict) else value
        for member in members if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(member, keras.Optimizer):
                found[id(member)] = member
    return list(found.values())


def innermost(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns the optimizer inside a `LossScaleOptimizer`, or else `optimizer` itself."""
    return optimizer.inner_optimizer if isinstance(optimizer, LossScaleOptimizer) else optimizer


def trained_state(model: keras.Model) -> list[keras.Variable]:
    """Returns the model's weights and the variables of all its optimizers."""
    return model.weights + [v for optimizer in optimizers_of(model) for v in optimizer.variables]


def takes_slices(optimizer: keras.Optimizer) -> bool:
    """Returns whether an optimizer must get sparse gradients as `tf.IndexedSlices`.

    That holds if its update is not Keras's own, since it may treat a table's unused rows
    differently.
    """
    inner = innermost(optimizer)
    if wrapped := optimizers_of(inner):
        return any(map(takes_slices, wrapped))
    owners = (base for base in type(inner).__mro__ if not base.__module__.startswith("keras."))
    return any(name in vars(base) for base in owners for name in _UPDATING)


def optimizer_state(model: keras.Model) -> list[keras.Variable]:
    return [variable for one in optimizers_of(model) for variable in one.variables]


def bytes_of(variables: Iterable[keras.Variable]) -> int:
    """Returns the bytes of `variables` on a device, counting a sharded one's longest block."""
    total = 0
    for variable in variables:
        value = keras_private.variable_value.of(variable, None)
        shape = value.longest_block if isinstance(value, ShardedVariable) else variable.shape
        total += math.prod(shape) * tf.as_dtype(variable.dtype).size
    return total


def resident_bytes(model: keras.Model) -> int:
    """Returns the bytes that the weights and the optimizers' state take on each device."""
    return bytes_of([*model.weights, *optimizer_state(model)])
