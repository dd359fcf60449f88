"""Loads weights and optimizer state under a strategy.

If the file has state for an optimizer that is not built yet, the optimizer is built first, or the
state is kept until the first training step builds it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.saving.models import handling_files


@contextlib.contextmanager
def loading(engine: Engine | None) -> Iterator[None]:
    """Wraps a load so that it keeps the state of unbuilt optimizers, which Keras would drop."""
    if engine is None:
        yield
        return

    def load(original: Any, optimizer: Any, store: Any) -> None:
        if not optimizer.built and len(store.keys()) > len(optimizer.variables):
            if optimizer is engine.model.optimizer and engine.has_stock_train_step:
                engine.build_optimizer()
            else:  # Only the step knows which weights this optimizer is for.
                state = {name: np.array(store[name]) for name in store.keys()}  # noqa: SIM118
                engine.keep_optimizer_state(optimizer, state)
                return
        original(optimizer, store)

    engine.forget_optimizer_states()
    with hooked(keras_private.BaseOptimizer, "load_own_variables", load), handling_files(engine):
        yield
    engine.changes.note_load()
