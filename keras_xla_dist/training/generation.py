"""Compiles the `generate` of keras-nlp's tasks, on the first replica."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from keras_xla_dist.errors import FallbackWarning, NotCompilableError
from keras_xla_dist.training import seeds

if TYPE_CHECKING:
    from keras_xla_dist.training.engine import Engine

_REFUSALS = (
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.UnimplementedError,
)


class Generation:
    """Stands in for a task's `generate_function`."""

    def __init__(self, engine: "Engine", step: Callable[..., Any]) -> None:
        self._engine = engine
        self._step = step
        self._plain = tf.function(self._stateless_step, jit_compile=False)
        mode = engine.effective_mode()
        self._compiled = tf.function(self._stateless_step, jit_compile=True) if mode else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        replicas, states = self._engine.replicas, self._states()
        with tf.device(replicas.devices[0]) if replicas.has_strategy else contextlib.nullcontext():
            result, values = self._run([tf.identity(s.value) for s in states], args, kwargs)
        for state, value in zip(states, values, strict=True):
            state.assign(value)
        return result

    def _run(self, *arguments: Any) -> Any:
        if self._compiled is None:
            return self._plain(*arguments)
        try:
            return self._compiled(*arguments)
        except _REFUSALS as error:
            refusal = error
        result = self._plain(*arguments)  # If this fails too, the fault is not XLA's.
        problem = f"XLA cannot compile `generate`: {refusal.message.strip()[:300]}"
        if self._engine.mode is True:
            raise NotCompilableError(f'{problem}\nUse `jit_compile="auto"`.') from refusal
        self._engine.notices.warn(f"{problem}\nIt runs without XLA.", FallbackWarning)
        self._compiled = None
        return result

    def _states(self) -> list[keras.Variable]:
        model = self._engine.model
        of_sampler = getattr(getattr(model, "sampler", None), "variables", [])
        return [*of_sampler, *(generator.state for generator in seeds.generators_of(model))]

    def _stateless_step(self, values: list[tf.Tensor], args: Any, kwargs: Any) -> Any:
        """Returns the seeds' new states, since XLA cannot write to the other replicas' copies."""
        states = self._states()
        with keras.StatelessScope(list(zip(states, values, strict=True))) as scope:
            result = self._step(*args, **kwargs)
        return result, [scope.get_current_value(state) for state in states]
