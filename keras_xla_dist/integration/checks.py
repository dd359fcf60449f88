"""Detects unsupported versions and mistakes in a model's set-up, before anything changes.

The usual mistake is a model, weight or optimizer that was made outside the strategy's scope.
"""

import functools
import warnings
from collections.abc import Iterable

import keras
import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.errors import FallbackWarning, NotCompilableError
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import innermost, optimizers_of, strategy_of
from keras_xla_dist.options import JitCompile

_SCOPE_EXAMPLE = """
    with strategy.scope():
        model = ...  # Make or load the model and its layers here.
        model.compile(optimizer=keras.optimizers.Adam(), ...)"""


@functools.cache
def version_problem() -> str | None:
    """Returns why this TensorFlow or Keras is unsupported, or None if both are supported."""
    moved = tf_private.moved() + keras_private.moved()
    if not moved:
        return None
    return (
        f"keras_xla_dist does not support TensorFlow {tf.__version__} with Keras "
        f"{keras.__version__}, which lack {', '.join(moved)}. Install versions from the range "
        "in its README."
    )


def is_supported() -> bool:
    return keras.backend.backend() == "tensorflow" and version_problem() is None


def refuse_stock_replicas(model: keras.Model | None = None) -> None:
    """Raises if unsupported versions would leave a step on several replicas to stock Keras."""
    if not version_problem():
        return
    strategies = tf.distribute.get_strategy(), getattr(model, "distribute_strategy", None)
    if any(strategy and strategy.num_replicas_in_sync > 1 for strategy in strategies):
        raise NotCompilableError(
            f"{version_problem()} Until then, use one device: on several replicas, stock Keras "
            "clips gradients wrongly and loses batches."
        )


def report_version_problem(mode: object, model: keras.Model | None = None) -> None:
    """Raises or warns about unsupported versions. Only a single replica may fall back to Keras."""
    refuse_stock_replicas(model)
    if mode is True:
        raise NotCompilableError(version_problem())
    if mode:
        message = f"{version_problem()} Until then, steps run as they do in stock Keras."
        warnings.warn(message, FallbackWarning, stacklevel=3)


def mode_in_force(mode: JitCompile, notices: Notices) -> JitCompile:
    """Returns the `jit_compile` mode to use, given that op determinism rules out XLA."""
    if not mode or not tf_private.is_op_determinism_enabled():
        return mode
    problem = "`tf.config.experimental.enable_op_determinism()` is on, so Keras rules out XLA."
    if mode is True:
        raise NotCompilableError(f'{problem} Leave it off, or use `jit_compile="auto"`.')
    notices.warn(f"{problem} The whole step runs without it.", FallbackWarning)
    return False


def check_scope(model: keras.Model, optimizers: Iterable[keras.Optimizer]) -> None:
    """Raises unless the model, its optimizers and any current scope share one strategy."""
    strategy = strategy_of(model)
    if tf.distribute.has_strategy() and tf.distribute.get_strategy() is not strategy:
        raise ValueError(
            f"Model '{model.name}' was made outside this strategy's scope. Use:{_SCOPE_EXAMPLE}"
        )
    for optimizer in optimizers:
        for part in (optimizer, innermost(optimizer)):
            if keras_private.optimizer_strategy.of(part) is not (
                strategy or tf_private.default_strategy()
            ):
                raise ValueError(
                    f"Optimizer '{part.name}' and model '{model.name}' were not made in the same "
                    f"strategy's scope. Use:{_SCOPE_EXAMPLE}"
                )


def check_trainable_setup(model: keras.Model) -> None:
    """Raises if the model's strategy or scope rules out `fit`, `evaluate` and `predict`."""
    check_scope(model, optimizers_of(model))
    strategy = strategy_of(model)
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise NotImplementedError(
            "Keras 3 cannot `fit`, `evaluate` or `predict` under `ParameterServerStrategy`. Write "
            "the step with `@kxd.function`, and schedule it with a `ClusterCoordinator`."
        )
    if strategy is None or strategy.num_replicas_in_sync == 1:
        return
    for weight in model.trainable_weights:
        if not strategy.extended.variable_created_in_scope(weight.value):
            raise ValueError(
                f"Weight '{weight.path}' was made outside the strategy's scope. "
                f"Use:{_SCOPE_EXAMPLE}"
            )
