"""Saves and loads under a strategy, in Keras's own formats."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_xla_dist.core.hooks import hooked
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.training import workers
from keras_xla_dist.training.backups import appearing_whole
from keras_xla_dist.training.engine import Engine
from keras_xla_dist.training.keras_private import keras_private


@functools.cache
def saved_as_stock(mixin: Any, stock: Any) -> type:
    """Returns `stock` with a mixin. Keras saves objects by `__class__`, which stays `stock`."""
    namespace = {"__class__": property(lambda _: stock), "__module__": stock.__module__}
    return type(stock)(stock.__name__, (mixin, stock), namespace)


@contextlib.contextmanager
def writing(engine: Engine | None, path: Any, overwrite: bool) -> Iterator[Any]:
    """Yields where to save. Any of a job's workers may save, alone or at the same time."""
    if engine is None or engine.replicas.worker_count == 1:
        yield path
        return
    is_local = isinstance(path, str | os.PathLike) and "://" not in str(path)
    with (
        hooked(tf_private.SyncOnReadVariable, "_get_cross_replica", workers.local_metric),
        appearing_whole(path) if is_local and overwrite else contextlib.nullcontext(path) as target,
    ):
        yield target


@contextlib.contextmanager
def loading(engine: Engine | None) -> Iterator[None]:
    """Keeps the saved state of optimizers that are not built yet, which Keras would drop."""
    if engine is None:
        yield
        return

    def load(original: Any, optimizer: Any, store: Any) -> None:
        if not optimizer.built and len(store.keys()) > len(optimizer.variables):
            if optimizer is engine.model.optimizer and engine.has_stock_train_step:
                engine.build_optimizer()
            else:  # Only the step knows which weights this optimizer is for.
                state = {name: np.array(store[name]) for name in store.keys()}  # noqa: SIM118
                engine.unloaded_state.append((optimizer, state))
                engine.forget_traces("train")
                return
        original(optimizer, store)

    engine.unloaded_state.clear()
    with hooked(keras_private.BaseOptimizer, "load_own_variables", load):
        yield
