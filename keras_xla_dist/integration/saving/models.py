"""Saves and exports models under a strategy, in Keras's own formats.

The files go to a temporary place first, so a failed save leaves the previous ones intact. The
contexts here also let one worker read the metrics and gradient accumulators alone, and make Keras
handle a sharded model one tensor at a time.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST, in_own_thread
from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.variables.sharded import ShardedVariable, served_to_the_chief
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import innermost, optimizers_of, strategy_of
from keras_xla_dist.integration.saving import scratch
from keras_xla_dist.integration.saving.files import appearing_whole, can_be_replaced, is_remote
from keras_xla_dist.integration.state import accumulation, metrics, sharding


@functools.cache
def saved_as_stock(mixin: Any, stock: Any) -> type:
    """Returns a subclass of `mixin` and `stock` that Keras saves as plain `stock`.

    Keras names an object's class by `__class__`, which the subclass overrides.
    """
    namespace = {"__class__": property(lambda _: stock), "__module__": stock.__module__}
    return type(stock)(stock.__name__, (mixin, stock), namespace)


def write(
    engine: Engine | None, save: Callable[[Any, bool], Any], path: Any, overwrite: bool
) -> Any:
    """Calls Keras's `save(path, overwrite)` so that the last good file outlives a failure."""
    with handling_files(engine), read_alone(engine):
        if engine is None or not can_be_replaced(path):
            return save(path, overwrite)
        if not overwrite and os.path.exists(path) and not keras_private.ask_to_overwrite(str(path)):
            return None
        return whole(lambda target: save(target, True), path)


def export(engine: Engine | None, save: Callable[[Any], Any], path: Any) -> Any:
    """Calls Keras's `export` through `save(path)`, with sharded weights gathered on the host."""
    strategy = engine and strategy_of(engine.model)
    # Each parameter server writes its own variables, and cannot see this machine's disk.
    has_servers = isinstance(strategy, tf.distribute.ParameterServerStrategy)
    if engine is None or (has_servers and is_remote(str(path))):
        return save(path)
    # A SavedModel is written from variables that all exist at once.
    sharded = list(filter(sharding.is_sharded, engine.model.weights))
    with sharding.standing_in(sharded, in_own_thread(lambda: list(map(_on_the_host, sharded)))):
        return whole(save, path)


def _on_the_host(variable: keras.Variable) -> tf.Variable:
    with tf.device(HOST):
        return tf.Variable(variable.numpy(), variable.trainable, name=variable.path)


def whole(save: Callable[[Any], Any], path: Any, obsolete: Collection[str] = ()) -> Any:
    """Runs `save` on a temporary path, and then moves the result to `path`.

    Keras's messages and errors are reworded to name the user's path.
    """
    if not can_be_replaced(path):
        return save(path)
    with appearing_whole(path, obsolete) as target:

        def reworded(text: Any) -> Any:
            return text.replace(target, str(path)) if isinstance(text, str) else text

        def say(original: Any, message: Any, *args: Any, **kwargs: Any) -> None:
            original(reworded(message), *args, **kwargs)

        try:
            with keras_private.print_message.hooked(say):
                return save(target)
        except (ValueError, AssertionError) as error:
            error.args = tuple(map(reworded, error.args))
            raise


@contextlib.contextmanager
def read_alone(engine: Engine | None) -> Iterator[None]:
    """Lets a worker save the metrics and the accumulators without the others."""
    with metrics.read_alone(engine), _as_of_the_last_update(engine):
        yield


def _as_of_the_last_update(engine: Engine | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the optimizers read as they did after their last update.

    After an error between two updates, a worker has accumulated only its own rows' gradients. The
    other workers may be gone, so those steps are left out of what is saved. The model keeps them.
    """
    if not (engine and engine.has_peers and accumulation.stays_unsettled(engine)):
        return contextlib.nullcontext()
    emptied: set[int] = set()
    counts = {}
    for optimizer in map(innermost, optimizers_of(engine.model)):
        if optimizer.built and (steps := optimizer.gradient_accumulation_steps):
            emptied.update(map(id, keras_private.accumulators.of(optimizer)))
            count = keras_private.iterations.of(optimizer)
            counts[id(count)] = tf.constant(count.numpy() // steps * steps, count.dtype)

    def read(original: Any, variable: keras.Variable) -> Any:
        if id(variable) in emptied:
            return tf.zeros(variable.shape, variable.dtype)
        return counts[id(variable)] if id(variable) in counts else original(variable)

    return hooked(keras.Variable, "value", read)


def for_the_chief(engine: Engine) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the chief can save the whole state. All workers must enter it."""
    accumulation.settle(engine)
    return served_to_the_chief(engine.team, sharding.sharded_state(engine.model))


def handling_files(engine: Engine | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context for a Keras save or load that suits sharding and cleans up after a kill."""
    if engine is None:
        return contextlib.nullcontext()
    return through_the_disk() if sharding.is_wanted(engine) else scratch.watching_keras()


@contextlib.contextmanager
def through_the_disk() -> Iterator[None]:
    """Makes Keras handle a file one tensor at a time, and gather no sharded variable needlessly."""
    with (
        keras_private.has_memory_for.hooked(lambda original, model: False),
        keras_private.saved_attributes.hooked(_without_gathering),
        scratch.watching_keras(),
    ):
        yield


def _without_gathering(attributes: Callable[[Any], Any], saveable: Any) -> list[Any]:
    """Lists an object's attributes for Keras, without gathering any sharded variable.

    Keras evaluates every property in search of layers, and skips those that raise. A LoRA layer's
    `kernel` reads its variables, and a chief that loads alone would wait for that all-gather.
    """

    def refuse(original: Any, variable: ShardedVariable) -> None:
        raise LookupError(f"'{variable.name}' is not gathered while Keras looks for layers.")

    with hooked(ShardedVariable, "numpy", refuse):
        return list(attributes(saveable))
