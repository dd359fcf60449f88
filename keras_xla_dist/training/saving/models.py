"""Saves under a strategy, in Keras's own formats."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

from keras_xla_dist.training import accumulation, metrics, sharding
from keras_xla_dist.training.engine import Engine
from keras_xla_dist.training.keras_private import keras_private
from keras_xla_dist.training.saving.files import appearing_whole, can_be_replaced


@functools.cache
def saved_as_stock(mixin: Any, stock: Any) -> type:
    """Returns `stock` with a mixin. Keras saves objects by `__class__`, which stays `stock`."""
    namespace = {"__class__": property(lambda _: stock), "__module__": stock.__module__}
    return type(stock)(stock.__name__, (mixin, stock), namespace)


def write(
    engine: Engine | None, save: Callable[[Any, bool], Any], path: Any, overwrite: bool
) -> Any:
    """Calls Keras's `save(path, overwrite)` so that the last good file outlives a failure."""
    if engine and engine.has_peers and accumulation.unsettled(engine):
        warnings.warn(
            "An error ended `fit` between two updates, so the gradients that are saved as "
            "accumulated since the last one are those of this worker's rows alone.",
            stacklevel=3,
        )
    joined = sharding.readable_alone(engine) if engine else contextlib.nullcontext()
    with joined, metrics.read_alone(engine):
        if engine is None or not can_be_replaced(path):
            return save(path, overwrite)
        if not overwrite and os.path.exists(path) and not keras_private.ask_to_overwrite(str(path)):
            return None
        with appearing_whole(path) as target:
            try:
                return save(target, True)
            except ValueError as error:  # Keras quotes the path that it refuses.
                error.args = tuple(
                    part.replace(target, str(path)) if isinstance(part, str) else part
                    for part in error.args
                )
                raise


def for_the_chief(engine: Engine) -> contextlib.AbstractContextManager[None]:
    """All workers enter this together, and the chief can then save the whole state alone."""
    accumulation.settle(engine)
    return sharding.readable_alone(engine, keeps=engine.team.is_chief)
