"""Defines `sharded`, a strategy's scope in which large variables are created sharded.

No device ever holds the whole model, so a model can be larger than one device's memory, as with
FSDP.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.variables import creation
from keras_xla_dist.errors import NotCompilableError
from keras_xla_dist.integration import checks
from keras_xla_dist.integration.engine import made_sharded
from keras_xla_dist.integration.parts import trainer_class
from keras_xla_dist.integration.saving.models import through_the_disk
from keras_xla_dist.options import Options


@contextlib.contextmanager
def sharded(strategy: tf.distribute.Strategy) -> Iterator[tf.distribute.Strategy]:
    """Replaces `strategy.scope()`, and gives each of N replicas 1/N of every large variable.

    ```python
    with kxd.sharded(strategy):
        model = kxd.accelerate(keras_hub.models.CausalLM.from_preset(preset))
        model.compile(optimizer="adamw")
    model.fit(dataset)
    ```

    Variables are drawn and loaded one at a time, with the values that they would have unsharded.
    Accelerated models that are made in it train as with `Options(shard="weights")`, and so does a
    `kxd.function` that uses its variables.

    Args:
        strategy: A `MirroredStrategy` or a `MultiWorkerMirroredStrategy`.
    """
    if not isinstance(strategy, tf.distribute.Strategy):
        raise TypeError(
            "`sharded` takes a strategy, as in `kxd.sharded(tf.distribute.MirroredStrategy())`. "
            f"Received: strategy={strategy!r}"
        )
    if problem := checks.version_problem():
        raise NotCompilableError(problem)
    creation.require_own_variables(strategy)

    def note(original: Any, model: keras.Model, *args: Any, **kwargs: Any) -> None:
        made_sharded.add(model)
        original(model, *args, **kwargs)

    with (
        creation.sharding_scope(Replicas.of(strategy), Options.timeout),
        hooked(trainer_class(), "__init__", note),
        through_the_disk(),
    ):
        yield strategy
