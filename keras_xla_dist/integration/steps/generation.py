"""Compiles the `generate` of keras-nlp's tasks, on the first replica."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm.collectives import in_own_thread
from keras_xla_dist.core.diagnostics.progress import phase
from keras_xla_dist.core.graph import faults, indices
from keras_xla_dist.errors import FallbackWarning, NotCompilableError
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import generators_of

_REFUSALS = (
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.UnimplementedError,
)


class Generation:
    """Stands in for a task's `generate_function`."""

    def __init__(self, engine: Engine, step: Callable[..., Any]) -> None:
        self._engine = engine
        self._step = step
        self._checks: list[faults.Check] = []
        of_sampler = getattr(getattr(engine.model, "sampler", None), "variables", [])
        self._states = [*of_sampler, *(g.state for g in generators_of(engine.model))]
        # XLA cannot write to the other replicas' copies of a seed, so it gets one of its own.
        self._own_states = in_own_thread(self._make_own_states)
        self._plain = tf.function(self._step_on_own_states, jit_compile=False)
        mode = engine.effective_mode()
        self._compiled = tf.function(self._step_on_own_states, jit_compile=True) if mode else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_first = self._compiled and not self._compiled.experimental_get_tracing_count()
        waiting = phase("compiling `generate`") if is_first else contextlib.nullcontext()
        with waiting, self._on_first_replica():
            for own, state in zip(self._own_states, self._states, strict=True):
                own.assign(state.value)
            result, fault = self._run(args, kwargs)
        number, index, size = fault.numpy().tolist()
        if number:
            raise self._checks[number - 1].error(index, size)
        for own, state in zip(self._own_states, self._states, strict=True):
            state.assign(own.read_value())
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

    def _on_first_replica(self) -> Any:
        replicas = self._engine.replicas
        return tf.device(replicas.devices[0]) if replicas.has_strategy else contextlib.nullcontext()

    def _make_own_states(self) -> list[tf.Variable]:
        with self._on_first_replica():
            return [tf.Variable(tf.zeros(s.shape, s.dtype), trainable=False) for s in self._states]

    def _step_on_own_states(self, args: Any, kwargs: Any) -> Any:
        # Keras's `StatelessScope` cannot carry a state out of the sampler's loop.
        shared = [state.value for state in self._states]
        self._use(self._own_states)
        try:
            return self._step(*args, **kwargs), self._first_fault()
        finally:
            self._use(shared)

    def _first_fault(self) -> tf.Tensor | None:
        """Tests the lookups of the prompt. Those in the sampler's loop are of its own draws."""
        fault = faults.none()
        for op in tf.compat.v1.get_default_graph().get_operations():
            if op.type in indices.GATHERS and indices.place_of_indices(op):
                self._checks.append(faults.Check.of_indices(op, f" '{op.name}'"))
                size = functools.partial(indices.size_of, op.inputs[0])
                for within in indices.ranges_of(op, size, op.inputs.__getitem__):
                    found = faults.found(len(self._checks), op.inputs[1], within)
                    fault = faults.first(fault, found)
        return fault

    def _use(self, variables: list[tf.Variable]) -> None:
        for state, variable in zip(self._states, variables, strict=True):
            keras_private.variable_value.set(state, variable)
