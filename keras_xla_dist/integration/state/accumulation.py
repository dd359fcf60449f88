"""Lets `fit` exchange accumulated gradients once for each update, and hides that from users."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.record import recorder
from keras_xla_dist.core.variables import deferred_sums
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import optimizers_of

_BATCH_HOOKS = "on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"


def can_defer(engine: Engine) -> bool:
    """A loss scale must see every summed gradient, so its inner optimizer is not looked at."""
    replicas, options = engine.replicas, engine.options
    return (
        any(optimizer.gradient_accumulation_steps for optimizer in optimizers_of(engine.model))
        and replicas.count > 1
        and not options.shard
        and not replicas.read_each_other(options.collective)
        and replicas.mirrors_variables
    )


def suits(engine: Engine, callbacks: list[Any]) -> bool:
    """Whether no worker's callback may save alone between two steps. All workers must ask."""
    if not engine.has_peers:
        return True
    hooks = (getattr(callback, name, None) for callback in callbacks for name in _BATCH_HOOKS)
    origins = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
    savers = keras.callbacks.ModelCheckpoint | keras.callbacks.BackupAndRestore
    rhythms = [c.save_freq for c in callbacks if isinstance(c, savers) and c.save_freq != "epoch"]
    own = rhythms if origins <= {"keras", "keras_xla_dist"} else None
    return all(other == rhythms for other in engine.team.gather_json(own, "callbacks"))


def unsettled(engine: Engine) -> list[Any]:
    return deferred_sums.among(
        keras_private.variable_value.of(accumulator)
        for optimizer in optimizers_of(engine.model)
        for accumulator in keras_private.accumulators.of(optimizer, ())
    )


def settle(engine: Engine) -> None:
    """Makes each copy of an accumulator hold one device's value. All workers must call it."""
    deferred_sums.settle(unsettled(engine))


@contextlib.contextmanager
def settling_on_reads(engine: Engine) -> Iterator[None]:
    def read(original: Any, variable: keras.Variable) -> Any:
        value = original(variable)
        if recorder.current() is None and deferred_sums.among([value]):
            settle(engine)
        return value

    try:
        with hooked(keras.Variable, "value", read):
            yield
    finally:
        if not engine.has_peers:  # Those settle after each epoch. After an error, one may be gone.
            settle(engine)
